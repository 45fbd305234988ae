"""A chat reply's text, sorted into reasoning, content and tool calls as it streams."""

from dataclasses import dataclass, field

from kvrelay.text.reasoning import ReasoningSplitter
from kvrelay.text.tools.finder import CallFinder
from kvrelay.text.tools.format import ToolCall

_SLICE_CHARS = 512  # each marker that is found costs a copy of the rest


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyReader:
    def __init__(self, splitter: ReasoningSplitter | None, finder: CallFinder | None) -> None:
        self._splitter, self._finder = splitter, finder

    @property
    def reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.reasoning

    def push(self, text: str) -> Parts:
        thought, text = self._splitter.push(text) if self._splitter else ("", text)
        if self._finder is None:
            return Parts(thought, text)
        slices = (text[at : at + _SLICE_CHARS] for at in range(0, len(text), _SLICE_CHARS))
        return self._with_calls(thought, "".join(map(self._finder.push, slices)), self._finder)

    def finish(self, *, cut_off: bool) -> Parts:
        thought, text = self._splitter.finish() if self._splitter else ("", "")
        if self._finder is None:
            return Parts(thought, text)
        content = self._finder.push(text) + self._finder.finish(cut_off=cut_off)
        return self._with_calls(thought, content, self._finder)

    @staticmethod
    def _with_calls(thought: str, content: str, finder: CallFinder) -> Parts:
        calls, finder.calls = finder.calls, []
        return Parts(thought, content, calls)
