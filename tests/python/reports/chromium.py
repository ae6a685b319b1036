"""Drives a headless Chromium by its DevTools protocol, over a pair of pipes."""

import fcntl
import json
import os
import select
import shutil
import subprocess

PATIENCE_S = 120
KEY_CODES = {"Tab": 9, "Enter": 13, "End": 35, "ArrowRight": 39}


def find():
    """Ubuntu's `chromium-browser` may be a stub that only asks for a snap, so each must prove that it runs."""
    for path in filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])):
        if subprocess.run([path, "--version"], capture_output=True).returncode == 0:
            return path
    return None


class Browser:
    def __init__(self, program, profile):
        its_input, self.commands = os.pipe()
        self.replies, its_output = os.pipe()
        # Chromium wants them as 3 and 4, so they must be neither before they are moved there.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (its_input, its_output)]
        options = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}", "--disable-gpu"]
        options += ["--no-sandbox", "--disable-dev-shm-usage"]  # For containers.
        options += ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        script = f'exec "$@" 3<&{ends[0]} 4>&{ends[1]}'
        self.process = subprocess.Popen(["bash", "-c", script, "bash", program, *options], pass_fds=ends)
        for end in (its_input, its_output, *ends):
            os.close(end)
        self.unread = b""
        self.events = []
        self.sent = 0
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        os.close(self.commands)  # Chromium then ends.
        try:
            self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
            os.close(self.replies)

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.replies], [], [], PATIENCE_S)[0], "Chromium does not answer"
            piece = os.read(self.replies, 1 << 20)
            assert piece, "Chromium has ended"
            self.unread += piece
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **params):
        self.sent += 1
        message = {"id": self.sent, "method": method, "params": params, **self.session}
        os.write(self.commands, json.dumps(message).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.sent:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, path, width=1280, height=900, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events):
            self.receive()
        self.settle()

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self):
        """Charts are drawn one frame after they are laid out."""
        self.evaluate("(async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame); })()")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)")

    def press(self, key, on=None, text=""):
        """A real key, after giving the focus to the first match of `on` that starts with `text`."""
        if on:
            matches = f"[...document.querySelectorAll({json.dumps(on)})]"
            self.evaluate(f"{matches}.find(node => node.textContent.startsWith({json.dumps(text)})).focus()")
        details = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **details)
        self.call("Input.dispatchKeyEvent", type="keyUp", **details)
        self.settle()

    def complaints(self):
        """Errors, console output, and requests for anything but the page."""
        methods = {"Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"}
        requests = [event for event in self.events if event["method"] == "Network.requestWillBeSent"]
        further = [event for event in requests[1:] if not event["params"]["request"]["url"].startswith("data:")]
        return [event for event in self.events if event["method"] in methods] + further
