"""Stop strings, matched on text as it arrives."""

from collections.abc import Sequence
from time import monotonic


class StopMatcher:
    """Passes text on at once, except for an ending that could still become a stop string.

    The stop string that is completed first wins, so it does not matter how the text is divided.
    """

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._keep_stop = keep_stop
        self._held = ""
        self.stopped = ""
        """The stop string that was found, if any."""

    def push(self, text: str) -> str:
        """The text that is now certain to be part of the answer."""
        if not self._stops:
            return text
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        certain = self._start_of_partial_match(text)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_partial_match(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                ending = text[start:]
                if any(stop.startswith(ending) for stop in self._stops):
                    return start
        return len(text)


class LineLimits(StopMatcher):
    """Also stops at a line that is indented too little, or at a line's end once time is up.

    Either counts as the stop string "\\n". The first line is never cut.
    """

    def __init__(
        self, stops: Sequence[str], *, keep_stop: bool, indent: int, seconds: float
    ) -> None:
        """The `seconds` run from the first text."""
        super().__init__(stops, keep_stop=keep_stop)
        self._indent = indent
        self._seconds = seconds
        self._began: float | None = None
        self._owed = 0
        """The spaces or tabs that this line still lacks."""

    def push(self, text: str) -> str:
        if self._began is None:
            self._began = monotonic()
        is_late = monotonic() - self._began > self._seconds
        return self._limited(super().push(text), is_late=is_late)

    def flush(self) -> str:
        return "" if self.stopped else self._limited(super().flush(), is_late=False)

    def _limited(self, text: str, *, is_late: bool) -> str:
        for at, character in enumerate(text):
            if self._owed and character not in " \t":
                self.stopped = "\n"
                return text[:at]
            if character == "\n" and is_late:
                self.stopped = "\n"
                return text[: at + 1]
            self._owed = self._indent if character == "\n" else max(0, self._owed - 1)
        return text
