"""Private attributes of fx's graphs and nodes."""

from torch import fx

from .names import Attribute, Table, on_first_use

NAMES: Table = {
    "is_erased": Attribute("_erased", lambda: fx.Graph().placeholder("x")),
    "root": Attribute("_root", fx.Graph),  # the sentinel that comes before a graph's first node and after its last
}
__getattr__ = on_first_use(globals(), NAMES)
