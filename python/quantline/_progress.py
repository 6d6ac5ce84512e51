"""Shows progress on standard error: a bar in a terminal or a notebook, and lines in a log."""

import sys
import time

BAR_WIDTH = 30
SECONDS_BETWEEN_BARS = 0.1
LONGEST_SILENCE = 30


class Display:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on and sys.stderr is not None
        self.is_watched = self.is_on and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self.shown = ""
        self.latest = 0.0 if self.is_watched else time.monotonic()

    def show(self, task: str, done: int, steps: int = 0) -> None:
        if time.monotonic() - self.latest < (SECONDS_BETWEEN_BARS if self.is_watched else LONGEST_SILENCE):
            return
        count = f"{done}/{steps}" if steps else str(done or "")
        if self.is_watched:
            bar = ("━" * (BAR_WIDTH * done // steps)).ljust(BAR_WIDTH, "─") if steps else ""
            self._replace(" ".join(filter(None, [task, bar, count])), "")
        else:
            self.log(f"{task} {count}")

    def log(self, line: str) -> None:
        self._replace(f"quantline: {line}", "\n")

    def clear(self) -> None:
        if self.shown:
            self._replace("", "\r")

    def _replace(self, text: str, end: str) -> None:
        # Spaces wipe the earlier text, since notebooks ignore the escape sequence for that.
        if self.is_on and text != self.shown:
            print("\r" * self.is_watched + text.ljust(len(self.shown)), end=end, file=sys.stderr, flush=True)
        self.shown, self.latest = "" if end else text, time.monotonic()
