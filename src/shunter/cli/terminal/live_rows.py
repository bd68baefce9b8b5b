"""The last rows of a terminal, which can still be rewritten."""

from collections.abc import Sequence
from typing import IO


class LiveRows:
    """The cursor rests at the end of the last. Its user keeps them within the window."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._shown = [""]

    def show(self, rows: Sequence[str]) -> None:
        """Writes over what differs and clears nothing first, so that nothing flickers."""
        old, new = self._shown, list(rows) or [""]
        last = min(len(old), len(new)) - 1
        first = next((at for at in range(last) if old[at] != new[at]), last)
        self._shown = new
        if first == len(old) - 1 and new[first].startswith(old[first]):
            self._write("\n".join(new[first:]).removeprefix(old[first]))
            return
        up = f"\x1b[{len(old) - 1 - first}A" if first < len(old) - 1 else ""
        rest = "\x1b[J" if len(new) < len(old) else "\x1b[K"
        self._write(f"\r{up}" + "\x1b[K\n".join(new[first:]) + rest)

    def commit(self, rows: Sequence[str]) -> None:
        """These are final, and can be of any number and length. The next rows begin below them."""
        self.show(rows)
        self._shown = [""]
        self._write("\n")

    def _write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()
