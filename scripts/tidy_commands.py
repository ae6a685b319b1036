"""Turns CMake's compile_commands.json, on standard input, into one that clang-tidy understands.

A .cu file that the emulator compiles as plain C++ keeps that command. Any other is parsed as clang's CUDA.
"""

import json
import re
import shlex
import sys
from pathlib import Path


def as_clang(entry: dict[str, str], stubs: Path) -> dict[str, str]:
    toolkit = Path(shlex.split(entry["command"])[0]).parent.parent
    folders_and_macros = re.findall(r' (?:-I|-D|-isystem[ =])(?:"[^"]*"|\S+)', entry["command"])
    flags = f"-x cuda -std=c++20 --cuda-device-only --cuda-gpu-arch=sm_90a --cuda-path={shlex.quote(str(toolkit))}"
    flags += f" -nocudalib -Xclang -target-sdk-version=13.0 -idirafter {shlex.quote(str(stubs))}"
    return entry | {"command": f"clang++ {flags}{''.join(folders_and_macros)} -c {shlex.quote(entry['file'])}"}


def main() -> None:
    stubs = Path(sys.argv[1]).resolve()
    # Clang includes this header of cuRAND's, which the build does not install.
    (stubs / "curand_mtgp32_kernel.h").touch()
    entries = json.load(sys.stdin)
    host = [entry for entry in entries if " -x cu " not in entry["command"]]
    covered = {entry["file"] for entry in host}
    json.dump(host + [as_clang(entry, stubs) for entry in entries if entry["file"] not in covered], sys.stdout)


if __name__ == "__main__":
    main()
