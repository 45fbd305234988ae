"""Finds stop strings in streamed text, and lets no part of one out."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self.stopped = False
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, new: str, *, armed: bool = True) -> str:
        """Returns the text that is safe to send. A stop that ends while unarmed is plain text."""
        text = self._held + new
        # The stop that ends first wins, so the result does not depend on how the text was split.
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.stopped, self._held = True, ""
            return text[: end if self._keep_stop else start]
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def _partial_start(text: str, stop: str) -> int:
    """Where the longest unfinished `stop` at the end of `text` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
