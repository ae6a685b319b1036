"""What `mfuse analyze` finds in a bundled recording, for machines without a GPU."""

import shlex
import subprocess
from pathlib import Path

from mfuse.demo import binary

TRACE = Path(__file__).parent / "recorded" / "gpt-1.3b.json.gz"


def analysis() -> str:
    """Raises OSError, with the reason, if the `mfuse` binary is missing or fails."""
    done = subprocess.run([binary.find(), "analyze", TRACE], capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise OSError(done.stderr.strip() or f"mfuse analyze ended with status {done.returncode}")
    return (
        "Recorded on an H100, not measured here: one step of a GPT with 1.3B parameters in plain PyTorch.\n\n"
        f"{done.stdout}\n"
        f"For its page: mfuse analyze {shlex.quote(str(TRACE))} --html report.html"
    )
