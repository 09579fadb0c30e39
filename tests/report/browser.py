"""A headless Chromium, controlled through the DevTools protocol on a pipe."""

import json
import os
import select
import subprocess
import time
from contextlib import contextmanager

from tests.report.test_browser import FLAGS

TIMEOUT = 60


class Browser:
    def __init__(self, process):
        self._process, self._buffer, self._request_id, self._session = process, b"", 0, {}
        self.events = []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        self._request_id += 1
        request = {"id": self._request_id, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        return self._read_until(lambda message: message.get("id") == self._request_id)["result"]

    def evaluate(self, expression):
        options = {"returnByValue": True, "awaitPromise": True}
        response = self.send_command("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_text(self, element_id):
        return self.evaluate(f"document.getElementById('{element_id}').textContent")

    def open_file(self, path):
        self._wait_for_event("Page.loadEventFired", "Page.navigate", url=path.as_uri())

    def reload_page(self):
        self._wait_for_event("Page.loadEventFired", "Page.reload")

    def press_keys(self, *keys, **options):
        for key in keys:
            text = {"text": key} if len(key) == 1 else {}
            self.send_command("Input.dispatchKeyEvent", type="keyDown", key=key, **text, **options)
            self.send_command("Input.dispatchKeyEvent", type="keyUp", key=key)

    def download_file(self, key, path):
        """Press `key`, and wait for the download at `path`."""
        self.send_command(
            "Page.setDownloadBehavior", behavior="allow", downloadPath=str(path.parent)
        )
        self.press_keys(key)
        deadline = time.monotonic() + TIMEOUT
        while not (path.exists() and path.stat().st_size):
            assert time.monotonic() < deadline, f"{path} was not downloaded."
            time.sleep(0.05)

    def _wait_for_event(self, event, method, **params):
        start = len(self.events)
        self.send_command(method, **params)
        if not any(message.get("method") == event for message in self.events[start:]):
            self._read_until(lambda message: message.get("method") == event)

    def _read_until(self, predicate):
        while True:
            while b"\0" not in self._buffer:
                assert select.select([self._process.stdout], [], [], TIMEOUT)[0], "Timed out."
                chunk = self._process.stdout.read(2**20)
                assert chunk, "Chromium exited."
                self._buffer += chunk
            raw_message, _, self._buffer = self._buffer.partition(b"\0")
            self.events.append(message := json.loads(raw_message))
            if predicate(message):
                return message


@contextmanager
def start_browser(profile_directory):
    flags = [flag for flag in FLAGS.split() if flag != "--dump-dom"]
    flags += ["--remote-debugging-pipe", f"--user-data-dir={profile_directory}"]
    flags += ["--window-size=1400,950"] + ["--no-sandbox"] * (os.geteuid() == 0)
    # Chromium reads commands from descriptor 3, and writes to descriptor 4.
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *flags]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
