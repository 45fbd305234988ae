"""Separates a model's reasoning from its content, as the text streams."""

from dataclasses import dataclass

from kvrelay.text.stops import PrefixMatcher, StopMatcher
from kvrelay.text.tools import kimi


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers between which a model reasons."""

    opener: str = "<think>"
    closer: str = "</think>"
    # These markers also end the reasoning, but they belong to the content.
    implicit_closers: tuple[str, ...] = ()


# The keys are the values of --reasoning-parser, as in vLLM.
FORMATS = {
    "deepseek_r1": ReasoningFormat(),
    "deepseek_v3": ReasoningFormat(),
    "qwen3": ReasoningFormat(),
    "glm45": ReasoningFormat(),
    "glm47": ReasoningFormat(),
    "kimi_k2": ReasoningFormat(implicit_closers=(kimi.FORMAT.opener,)),
}


def pick_format(model_type: str, template: str) -> str:
    """Returns a key of FORMATS, or "" if the model does not reason."""
    if "</think>" not in template and "<think>" not in template:
        return ""
    if model_type == "kimi_k2" or kimi.FORMAT.opener in template:
        return "kimi_k2"
    if model_type.startswith("glm"):
        return "glm45"
    if model_type.startswith("qwen3"):
        return "qwen3"
    return "deepseek_r1"


class ReasoningParser:
    """Parses the reasoning of one reply.

    A reply has reasoning only if the prompt has `opened` it, or if it begins with the opener.
    """

    def __init__(self, format: ReasoningFormat, *, opened: bool) -> None:
        self.in_reasoning = opened
        self._format = format
        # This becomes None once it is known whether the reply begins with the opener.
        self._prefix_matcher: PrefixMatcher | None = PrefixMatcher(format.opener)
        self._closer_matcher = StopMatcher([format.closer, *format.implicit_closers])
        self._strips_newlines = False

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new content."""
        if self._prefix_matcher:
            if not self._prefix_matcher.push(text):
                return "", ""
            text = self._begin(self._prefix_matcher)

        reasoning = ""
        if self.in_reasoning:
            reasoning = self._closer_matcher.push(text)
            if not self._closer_matcher.matched_stop:
                return reasoning, ""
            text = self._end_reasoning()

        # The blank line after the closer comes from the template, and is no part of the content.
        if self._strips_newlines:
            text = text.lstrip("\n")
            self._strips_newlines = not text
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        """Returns the reasoning and the content that were held back."""
        held = (self._prefix_matcher or self._closer_matcher).flush()
        return (held, "") if self.in_reasoning else ("", held)

    def _begin(self, prefix: PrefixMatcher) -> str:
        """Returns the reply so far, without any opener that it begins with."""
        self._prefix_matcher = None
        if not prefix.matched:
            return prefix.flush()
        self.in_reasoning = True
        return prefix.text.removeprefix(self._format.opener)

    def _end_reasoning(self) -> str:
        """Returns the start of the content."""
        self.in_reasoning = False
        self._strips_newlines = True
        closer = self._closer_matcher.matched_stop
        content = self._closer_matcher.text_after_stop
        return content if closer == self._format.closer else closer + content
