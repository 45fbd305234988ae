"""Separates a model's reasoning from its content, as the text streams."""

from dataclasses import dataclass

from kvrelay.text import harmony
from kvrelay.text.parts import Reasoning, Segment, Text
from kvrelay.text.stops import PrefixMatcher, StopMatcher
from kvrelay.text.tools import gemma, kimi, xml_formats


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers between which a model reasons."""

    opener: str = "<think>"
    closer: str = "</think>"
    # These markers also end the reasoning, but they belong to the content.
    implicit_closers: tuple[str, ...] = ()
    label: str = ""  # a word that follows the opener, and is no part of the reasoning
    # If the model may reason again after the reasoning was closed, it begins with this.
    reopener: str = ""
    quote: str = ""  # Between two of these, the reopener is part of a call's argument.
    stays_in_content: bool = False  # The client gets the reasoning as content, with its markers.


# Only a grammar uses these markers. Harmony's messages have a parser of their own, in harmony.py.
HARMONY = ReasoningFormat(opener=harmony.ANALYSIS_HEADER, closer=harmony.END)
GEMMA4 = ReasoningFormat(
    opener="<|channel>",
    closer="<channel|>",
    label="thought",
    reopener="<|channel>thought\n",
    quote=gemma.GEMMA4_QUOTE,
)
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


class _Reopening:
    """Passes content on up to a reopener that is not inside a call's argument."""

    def __init__(self, format: ReasoningFormat) -> None:
        self.text_after: str | None = None  # None until a reopener has come
        self._format = format
        self._is_quoted = False
        self._matcher = self._new_matcher()

    def push(self, text: str) -> str:
        content = self._matcher.push(text)
        while self._matcher.matched_stop:
            text = self._matcher.text_after_stop
            if self._matcher.matched_stop == self._format.reopener:
                self.text_after = text
                break
            self._is_quoted = not self._is_quoted
            self._matcher = self._new_matcher()
            content += self._format.quote + self._matcher.push(text)
        return content

    def flush(self) -> str:
        return self._matcher.flush()

    def _new_matcher(self) -> StopMatcher:
        reopener = "" if self._is_quoted else self._format.reopener
        return StopMatcher([marker for marker in (reopener, self._format.quote) if marker])


class ReasoningParser:
    """Parses the reasoning of one reply.

    A reply has reasoning only if the prompt has `opened` it, or if it begins with the opener. With
    `may_reopen`, the format's reopener also begins reasoning in the middle of the content.
    """

    def __init__(self, format: ReasoningFormat, *, opened: bool, may_reopen: bool = True) -> None:
        self.in_reasoning = opened
        self.stays_in_content = format.stays_in_content
        self._format = format
        # This becomes None once it is known whether the reply begins with the opener.
        self._prefix_matcher: PrefixMatcher | None = PrefixMatcher(format.opener)
        self._label_matcher: PrefixMatcher | None = None  # only set right after the opener
        self._closer_matcher = StopMatcher([format.closer, *format.implicit_closers])
        self._reopening = _Reopening(format) if may_reopen and format.reopener else None
        self._strips_newlines = False
        self._has_reasoned = False
        self._has_content = False
        # This precedes the next reasoning: an opener that stays, or a line end between two blocks.
        self._lead = format.opener if format.stays_in_content else ""

    def push(self, text: str) -> list[Segment]:
        segments: list[Segment] = []
        rest: str | None = text
        while rest is not None:
            reasoning, content = self._push_until_reopened(rest)
            if reasoning:
                segments.append(Reasoning(reasoning))
            if not self.in_reasoning:  # Even without content, this shows that the reasoning ended.
                segments.append(Text(content))
            rest = self._reopen() if self._reopening else None
        return segments

    def finish(self, *, cut_off: bool) -> list[Segment]:
        """Returns what was held back."""
        held = (self._prefix_matcher or self._label_matcher or self._closer_matcher).flush()
        if self.in_reasoning:
            return [Reasoning(self._with_lead(held))]
        return [Text(held + (self._reopening.flush() if self._reopening else ""))]

    def _push_until_reopened(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new content. It stops where the reasoning reopens."""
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
            reasoning = self._with_lead(self._closer_matcher.push(text))
            if not self._closer_matcher.matched_stop:
                return reasoning, ""
            text = self._end_reasoning()
            if self.stays_in_content:
                reasoning += self._format.closer

        # The blank line after the closer comes from the template, and is no part of the answer.
        content = self._without_leading_newlines(text)
        if self.stays_in_content:
            reasoning += text[: len(text) - len(content)]
        if self._reopening:
            content = self._reopening.push(content)
            self._has_content = self._has_content or bool(content)
        return reasoning, content

    def _reopen(self) -> str | None:
        """If a reopener has come, returns the text after it, to be pushed again."""
        if self._reopening is None or self._reopening.text_after is None:
            return None
        text = self._reopening.text_after
        self._reopening = _Reopening(self._format)
        self._closer_matcher = StopMatcher([self._format.closer, *self._format.implicit_closers])
        self._lead = "\n" if self._has_reasoned else ""
        self._strips_newlines = True
        self.in_reasoning = True
        return text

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

    def _with_lead(self, reasoning: str) -> str:
        if not reasoning and not self.stays_in_content:
            return ""
        lead = self._lead
        self._lead = ""
        self._has_reasoned = True
        return lead + reasoning

    def _without_leading_newlines(self, text: str) -> str:
        if self._strips_newlines:
            text = text.lstrip("\n")
            self._strips_newlines = not text
        return text

    def _end_reasoning(self) -> str:
        """Returns the start of the content."""
        self.in_reasoning = False
        self._strips_newlines = not self._has_content
        closer = self._closer_matcher.matched_stop
        content = self._closer_matcher.text_after_stop
        return content if closer == self._format.closer else closer + content
