"""The `mfuse` command, which the demo calls as a user would."""

import os
import shutil
import sysconfig


def find() -> str:
    """Raises FileNotFoundError, with the reason."""
    beside = shutil.which("mfuse", path=sysconfig.get_path("scripts"))
    binary = os.environ.get("MFUSE_BINARY") or beside or shutil.which("mfuse")
    if binary is None:
        raise FileNotFoundError("the mfuse binary is neither beside this Python nor on the PATH")
    return binary
