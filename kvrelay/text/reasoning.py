"""Separates a model's reasoning from its content, as the text streams."""

from dataclasses import dataclass

from kvrelay.text import harmony
from kvrelay.text.stops import PrefixMatcher, StopMatcher
from kvrelay.text.tools import kimi, xml_formats


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers between which a model reasons."""

    opener: str = "<think>"
    closer: str = "</think>"
    # These markers also end the reasoning, but they belong to the content.
    implicit_closers: tuple[str, ...] = ()
    label: str = ""  # a word that follows the opener, and is no part of the reasoning
    # The model may begin to reason even though the prompt has closed the reasoning.
    may_reopen: bool = False
    stays_in_content: bool = False  # The client gets the reasoning as content, with its markers.


# Harmony's messages have a parser of their own, in harmony.py.
HARMONY = ReasoningFormat(opener=harmony.ANALYSIS_HEADER, closer=harmony.END)
GEMMA4 = ReasoningFormat(opener="<|channel>", closer="<channel|>", label="thought", may_reopen=True)
MISTRAL = ReasoningFormat(opener="[THINK]", closer="[/THINK]")

# The keys are the values of --reasoning-parser, as in vLLM.
FORMATS = {
    "deepseek_r1": ReasoningFormat(),
    "deepseek_v3": ReasoningFormat(),
    "qwen3": ReasoningFormat(),
    "glm45": ReasoningFormat(),
    "glm47": ReasoningFormat(),
    "kimi_k2": ReasoningFormat(implicit_closers=(kimi.FORMAT.opener,)),
    "minimax_m2": ReasoningFormat(),
    "minimax_m2_append_think": ReasoningFormat(stays_in_content=True),
    "gemma4": GEMMA4,
    "mistral": MISTRAL,
    "openai_gptoss": HARMONY,
}


def pick_format(model_type: str, template: str) -> str:
    """Returns a key of FORMATS, or "" if the model does not reason."""
    if all(sign in template for sign in harmony.TEMPLATE_SIGNS):
        return "openai_gptoss"
    if GEMMA4.closer in template:
        return "gemma4"
    if MISTRAL.opener in template:
        return "mistral"
    if "</think>" not in template and "<think>" not in template:
        return ""
    if model_type == "kimi_k2" or kimi.FORMAT.opener in template:
        return "kimi_k2"
    if xml_formats.MINIMAX.opener in template:
        return "minimax_m2"
    if xml_formats.DSML in template:
        return "deepseek_v3"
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
        self.stays_in_content = format.stays_in_content
        self._format = format
        # This becomes None once it is known whether the reply begins with the opener.
        self._prefix_matcher: PrefixMatcher | None = PrefixMatcher(format.opener)
        self._label_matcher: PrefixMatcher | None = None  # only set right after the opener
        self._closer_matcher = StopMatcher([format.closer, *format.implicit_closers])
        self._strips_newlines = False
        self._unsent_opener = format.opener if format.stays_in_content else ""

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new content."""
        if self._prefix_matcher:
            if not self._prefix_matcher.push(text):
                return "", ""
            text = self._begin(self._prefix_matcher)
        if self._label_matcher:
            if not self._label_matcher.push(text):
                return "", ""
            text = self._drop_label(self._label_matcher)

        reasoning = ""
        if self.in_reasoning:
            text = self._without_leading_newlines(text)
            reasoning = self._take_opener() + self._closer_matcher.push(text)
            if not self._closer_matcher.matched_stop:
                return reasoning, ""
            text = self._end_reasoning()
            if self.stays_in_content:
                reasoning += self._format.closer

        # The blank line after the closer comes from the template, and is no part of the answer.
        content = self._without_leading_newlines(text)
        if self.stays_in_content:
            reasoning += text[: len(text) - len(content)]
        return reasoning, content

    def finish(self) -> tuple[str, str]:
        """Returns the reasoning and the content that were held back."""
        held = (self._prefix_matcher or self._label_matcher or self._closer_matcher).flush()
        return (self._take_opener() + held, "") if self.in_reasoning else ("", held)

    def _begin(self, prefix: PrefixMatcher) -> str:
        """Returns the reply so far, without any opener that it begins with."""
        self._prefix_matcher = None
        if not prefix.matched:
            return prefix.flush()
        self.in_reasoning = True
        if self._format.label:
            self._label_matcher = PrefixMatcher(self._format.label)
        return prefix.text.removeprefix(self._format.opener)

    def _drop_label(self, label: PrefixMatcher) -> str:
        """Returns the reasoning so far, without any label that it begins with."""
        self._label_matcher = None
        if not label.matched:
            return label.flush()
        self._strips_newlines = True
        return label.text.removeprefix(self._format.label)

    def _take_opener(self) -> str:
        opener = self._unsent_opener
        self._unsent_opener = ""
        return opener

    def _without_leading_newlines(self, text: str) -> str:
        if self._strips_newlines:
            text = text.lstrip("\n")
            self._strips_newlines = not text
        return text

    def _end_reasoning(self) -> str:
        """Returns the start of the content."""
        self.in_reasoning = False
        self._strips_newlines = True
        closer = self._closer_matcher.matched_stop
        content = self._closer_matcher.text_after_stop
        return content if closer == self._format.closer else closer + content
