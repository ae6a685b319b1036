class Unproved(Exception):
    """The message says why the function is not known to be the rule."""

    source = ""  # the line at fault, if it is one line
