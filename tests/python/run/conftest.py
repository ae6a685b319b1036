import contextlib
import gzip
import json

import pytest

from mfuse.run.hooks import Hooks


class Watched:
    """This process, as a script under `mfuse run`."""

    def __init__(self, folder):
        self.folder, self.hooks = folder, Hooks()
        self.hooks.install()

    def exit(self):
        if self.hooks._session is not None:
            self.hooks._session._at_exit()
        self.hooks.remove()

    @property
    def status(self):
        return json.loads((self.folder / ".ranks" / "0.json").read_text())

    @property
    def notes(self):
        return " ".join(self.status["notes"])

    def names(self, phase="before"):
        (path,) = (self.folder / phase).glob("*.json.gz")
        assert path == self.folder / self.status[phase]["trace"]
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        return [event["name"] for event in events if event.get("cat") == "user_annotation"]

    def recorded_steps(self, phase="before"):
        return [int(name.partition("#")[2]) for name in self.names(phase) if name.startswith("ProfilerStep#")]


@pytest.fixture
def watch(monkeypatch, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**settings):
            defaults = {"fuse": False, "counters": True, "watch": False, "warmup": 3, "steps": 4, "model": None}
            monkeypatch.setenv("MFUSE_RUN", json.dumps(defaults | {"precision": None} | settings))
            monkeypatch.setenv("MFUSE_RUN_FOLDER", str(tmp_path))
            watched = Watched(tmp_path)
            stack.callback(watched.exit)
            return watched

        yield start
