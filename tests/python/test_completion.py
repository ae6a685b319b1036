"""Tab completion, typed into the real shells."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess
import time

import pytest

from command import BINARY, completions, run

# What is typed before Tab, and the arguments that the shell then passes on.
TYPED = {
    "ana": "analyze",
    "analyze --pe": "analyze --peak-tflops",
    "analyze tra": "analyze trace of a step.json",
    "analyze x --html=tra": "analyze x --html=trace of a step.json",
    "diff --full a tra": "diff --full a trace of a step.json",
    "top --source g": "top --source gpm",
    "top --source=c": "top --source=cupti",
    "mfu --gpu h100-s": "mfu --gpu h100-sxm",
    "mfu --seq-len tra": "mfu --seq-len tra",
    "completion f": "completion fish",
}
# Each starts without the user's settings, and loads the script as --help says.
SHELLS = {
    "bash": ("bash --norc -i", "source <(mfuse completion bash)"),
    "zsh": ("zsh -f -i", "bindkey -e; autoload compinit; compinit -uD; source <(mfuse completion zsh)"),
    "fish": ("fish --no-config -i", "mfuse completion fish | source"),
}


class Terminal:
    def __init__(self, command, folder):
        self._end, theirs = pty.openpty()
        path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
        environment = {"PATH": path, "HOME": str(folder), "TERM": "xterm", "LANG": "C.UTF-8"}
        self._shell = subprocess.Popen(
            ["setsid", "--ctty", *command.split()],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=folder,
            env=environment,
        )
        os.close(theirs)

    def shown_after(self, keys):
        """The arguments that `show` next prints."""
        os.write(self._end, keys.encode())
        screen, deadline = b"", time.monotonic() + 60
        while not (found := re.search(rb"<<(.*)>>", screen)):
            assert select.select([self._end], [], [], max(deadline - time.monotonic(), 0))[0], screen
            screen += os.read(self._end, 4096)
        return found[1].decode()

    def close(self):
        self._shell.send_signal(signal.SIGKILL)
        self._shell.wait()
        os.close(self._end)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(shell, tmp_path):
    if shutil.which(shell) is None:
        pytest.skip(f"needs {shell}")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mfuse").symlink_to(BINARY)
    (tmp_path / "bin/show").write_text('#!/bin/sh\nshift\necho "<<$*>>"\n')
    (tmp_path / "bin/show").chmod(0o755)
    (tmp_path / "trace of a step.json").touch()
    command, set_up = SHELLS[shell]
    terminal = Terminal(command, tmp_path)
    try:
        assert terminal.shown_after(f"{set_up}; show it ready\n") == "ready"
        # Ctrl-A goes back to the start of the line, so that it is shown and not run.
        assert {typed: terminal.shown_after(f"mfuse {typed}\t\x01show \n") for typed in TYPED} == TYPED
    finally:
        terminal.close()


def test_every_command_and_option_of_the_help_is_offered():
    commands = re.findall(r"^  (\w+)  ", run("--help").stdout.partition("Examples:")[0], re.MULTILINE)
    assert completions("") == commands and "analyze" in commands
    for command in commands:
        listed = re.findall(r"^ +(?:-\w, *)?(--[\w-]+)", run(command, "--help").stdout.split("Examples:")[0], re.M)
        assert sorted(completions(command, "--")) == sorted(listed), command


@pytest.mark.parametrize("words", [[], ["nonsense", "--what", ""], ["top", "--", "--", "=", "--="], ["diff", *"abc"]])
def test_any_line_gets_an_answer(words):
    done = run("__complete", *words)
    assert (done.returncode, done.stdout.splitlines()[0], done.stderr) == (0, "words", "")


def test_another_shell_is_refused():
    done = run("completion", "tcsh")
    assert (done.returncode, done.stdout) == (2, "")
    assert "tcsh" in done.stderr and "zsh" in done.stderr
