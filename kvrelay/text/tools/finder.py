"""Takes the tool calls out of streamed text.

A call is held back until it is whole and sound, since one that proves malformed or is cut off has
to come back as content.
"""

import re

from kvrelay.text.stops import PrefixMatcher, StopMatcher
from kvrelay.text.tools.format import Schemas, ToolCall, ToolFormat


class _Block:
    """What has come since an opener."""

    def __init__(self, format: ToolFormat, opener: str) -> None:
        self.opener = opener  # empty for a bare call
        self.parts: list[str] = []
        self._closer = format.closer
        opens, closes = map(re.escape, format.quotes)
        escapes = r"(?s:\\.)|" if format.quotes[0] == '"' else ""
        outside = f"{opens}|{re.escape(format.closer or '')}"
        self._patterns = (re.compile(outside), re.compile(escapes + closes))
        self._longest = max(map(len, (format.closer or "", *format.quotes)))
        self._quoted, self._unscanned = False, ""

    def push(self, new: str) -> str | None:
        """Returns what follows the closer, once that has come."""
        if self._closer is None:
            return self.parts.append(new)  # type: ignore[func-returns-value]
        text, at = self._unscanned + new, 0
        while match := self._patterns[self._quoted].search(text, at):
            at = match.end()
            if match[0] == self._closer:
                self.parts.append(new[: at - len(self._unscanned)])
                return text[at:]
            self._quoted ^= match[0][0] != "\\"
        self.parts.append(new)
        self._unscanned = text[max(at, len(text) - self._longest) :]
        return None


class CallFinder:
    def __init__(self, format: ToolFormat, schemas: Schemas, *, only_first: bool = False) -> None:
        """With `only_first`, a reply that does not begin with a call is all content."""
        self.calls: list[ToolCall] = []
        self._format, self._schemas, self._only_first = format, schemas, only_first
        first = format.opener if only_first else format.bare_prefix
        self._opening = PrefixMatcher(first) if first else None
        self._openers = [format.opener] if format.opener else []
        self._search = StopMatcher(self._openers)
        self._block: _Block | None = None
        self._space: list[str] = []  # held back, because it is dropped before a call
        self._after_call = False

    def push(self, text: str) -> str:
        """Returns content, and adds to `calls`."""
        if self._opening:
            if not self._opening.push(text):
                return ""
            opening, self._opening = self._opening, None
            self._space, text = [opening.space], opening.text
            if self._only_first and not opening.found:
                self._search = StopMatcher([])
            elif opening.found and not self._only_first:
                self._block = _Block(self._format, "")
        content = []
        while text:
            if self._block is None:
                content.append(self._content(self._search.push(text)))
                if not self._search.stopped:
                    break
                text, self._block = self._search.rest, _Block(self._format, self._format.opener)
                self._search = StopMatcher(self._openers)
            elif (rest := self._block.push(text)) is None:
                break
            else:
                content.append(self._close(self._block, self._format.closer or ""))
                text = rest
        return "".join(content)

    def finish(self, *, cut_off: bool) -> str:
        if self._opening:
            return self._opening.flush()
        if self._block is None:
            content = self._content(self._search.flush())
        elif cut_off:
            content = self._content(self._block.opener + "".join(self._block.parts))
        else:  # a model may end its turn in place of the closer
            content = self._close(self._block, "")
        return content if self._after_call else content + "".join(self._space)

    def _close(self, block: _Block, closer: str) -> str:
        self._block, text = None, "".join(block.parts)
        try:
            calls = self._format.parse(text.removesuffix(closer), self._schemas)
        except (ValueError, RecursionError):
            calls = []
        if not calls or not (block.opener or all(call.name in self._schemas for call in calls)):
            return self._content(block.opener + text)
        self.calls += calls
        self._space, self._after_call = [], True
        return ""

    def _content(self, text: str) -> str:
        if not (visible := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space, self._after_call = self._space, [text[len(visible) :]], False
        return "".join(space) + visible
