"""A minimal client of Marionette, Firefox's WebDriver protocol. Playwright needs BiDi commands that the ESR lacks."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.studio.page_actions import TIMEOUT_MS

ELEMENT_KEY = "element-6066-11e4-a52e-4f735466cecf"  # defined by the WebDriver specification


def wait_until(condition, description):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.2)
    return result


class Marionette:
    """One session. A message is JSON, preceded by its length and a colon."""

    def __init__(self, stream):
        self.stream = stream
        self._read_message()  # the greeting
        self.send_command("NewSession", strictFileInteractability=False)

    def _read_message(self):
        length_text = b""
        while (character := self.stream.read(1)) not in (b":", b""):
            length_text += character
        return json.loads(self.stream.read(int(length_text)))

    def send_command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result and result.get("value")

    def evaluate(self, expression):
        return self.send_command("ExecuteScript", script=f"return {expression}", args=[])

    def wait_for_text(self, selector, text):
        expression = f"document.querySelector({selector!r})?.textContent.includes({text!r})"
        wait_until(lambda: self.evaluate(expression), f"{text!r} in {selector}")

    def _find_element(self, selector):
        return self.send_command("FindElement", using="css selector", value=selector)[ELEMENT_KEY]

    def click_element(self, selector):
        self.send_command("ElementClick", id=self._find_element(selector))

    def send_keys(self, selector, text):
        """Type `text`. For a file input, it is the paths to upload, one on each line."""
        self.send_command("ElementSendKeys", id=self._find_element(selector), text=text)

    def drag_mouse(self, screen_points):
        first_move, *moves = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in screen_points)
        actions = [first_move, {"type": "pointerDown", "button": 0}, *moves, {"type": "pointerUp", "button": 0}]
        self.send_command("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])


@contextmanager
def run_firefox(executable, profile_directory):
    """Yield a session of a headless Firefox, which chooses a free port and writes it into its profile."""
    (profile_directory / "user.js").write_text('user_pref("marionette.port", 0);')
    port_path = profile_directory / "MarionetteActivePort"
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile_directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = int(wait_until(lambda: port_path.exists() and port_path.read_text(), "Firefox to start"))
            with socket.create_connection(("127.0.0.1", port), TIMEOUT_MS / 1000) as connection:
                yield Marionette(connection.makefile("rwb"))
        finally:
            process.kill()
