"""Separates a model's reasoning from its answer, as the text streams."""

from dataclasses import dataclass

from kvrelay.text.stops import PrefixMatcher, StopMatcher
from kvrelay.text.tools import kimi


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str = "<think>"
    closer: str = "</think>"
    interrupters: tuple[str, ...] = ()  # these end it too, and belong to the answer


FORMATS = {
    "deepseek_r1": ReasoningFormat(),
    "deepseek_v3": ReasoningFormat(),
    "qwen3": ReasoningFormat(),
    "glm45": ReasoningFormat(),
    "glm47": ReasoningFormat(),
    "kimi_k2": ReasoningFormat(interrupters=(kimi.FORMAT.opener,)),
}


def pick_format(model_type: str, template: str) -> str:
    """Empty if the model does not reason."""
    if "</think>" not in template and "<think>" not in template:
        return ""
    if model_type == "kimi_k2" or kimi.FORMAT.opener in template:
        return "kimi_k2"
    if model_type.startswith("glm"):
        return "glm45"
    return "qwen3" if model_type.startswith("qwen3") else "deepseek_r1"


class ReasoningSplitter:
    def __init__(self, format: ReasoningFormat, *, opened: bool) -> None:
        """Unless the prompt has `opened` the reasoning, there is none without a leading opener."""
        self.reasoning = opened  # now
        self._format = format
        self._opening: PrefixMatcher | None = PrefixMatcher(format.opener)
        self._search = StopMatcher([format.closer, *format.interrupters])
        self._just_closed = False

    def push(self, text: str) -> tuple[str, str]:
        """Returns reasoning and answer."""
        if opening := self._opening:
            if not opening.push(text):
                return "", ""
            self._opening, self.reasoning = None, self.reasoning or opening.found
            text = opening.text[len(self._format.opener) :] if opening.found else opening.flush()
        thought = ""
        if self.reasoning:
            thought = self._search.push(text)
            if not (end := self._search.stopped):
                return thought, ""
            self.reasoning, self._just_closed = False, True
            text = self._search.rest if end == self._format.closer else end + self._search.rest
        if self._just_closed:  # the blank line is the template's, and no part of the answer
            text = text.lstrip("\n")
            self._just_closed = not text
        return thought, text

    def finish(self) -> tuple[str, str]:
        held = (self._opening or self._search).flush()
        return (held, "") if self.reasoning else ("", held)
