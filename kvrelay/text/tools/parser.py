"""Takes the tool calls out of streamed text.

A call is held back until it is complete and valid, because one that proves malformed or is cut off
has to come back as content.
"""

import re
from collections.abc import Iterable

from kvrelay.text.stops import PrefixMatcher, StopMatcher
from kvrelay.text.tools.format import SeparateCalls, ToolCall, ToolFormat, ToolSchemas
from kvrelay.text.tools.separate import separate_calls


class _Section:
    """Collects the text that follows an opener, up to the first closer outside a quoted value."""

    def __init__(self, format: ToolFormat, opener: str) -> None:
        self.opener = opener  # empty if the calls began with the format's bare prefix
        self._deltas: list[str] = []
        self._closer = format.closer
        closer = format.closer or ""
        open_quote, close_quote = format.quotes
        escape = r"(?s:\\.)|" if open_quote == '"' else ""
        self._outside_quotes = re.compile(f"{re.escape(open_quote)}|{re.escape(closer)}")
        self._inside_quotes = re.compile(escape + re.escape(close_quote))
        self._longest_marker_chars = max(len(closer), len(open_quote), len(close_quote))
        self._is_quoted = False
        self._tail = ""  # is searched again, because a marker may have begun in it

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    def push(self, delta: str) -> str | None:
        """Returns the text after the closer, or None if the closer has not come yet."""
        if self._closer is None:
            self._deltas.append(delta)
            return None
        text = self._tail + delta
        position = 0
        while True:
            pattern = self._inside_quotes if self._is_quoted else self._outside_quotes
            match = pattern.search(text, position)
            if match is None:
                break
            position = match.end()
            if match[0] == self._closer:
                self._deltas.append(delta[: position - len(self._tail)])
                return text[position:]
            is_escape = match[0][0] == "\\"
            if not is_escape:
                self._is_quoted = not self._is_quoted
        self._deltas.append(delta)
        self._tail = text[max(position, len(text) - self._longest_marker_chars) :]
        return None


class ToolParser:
    """Parses the tool calls of one reply, in any format.

    With `only_at_start`, a reply that does not begin with a call is all content.
    """

    def __init__(
        self, format: ToolFormat, schemas: ToolSchemas, *, only_at_start: bool = False
    ) -> None:
        self._format = format
        self._schemas = schemas
        self._only_first = only_at_start
        self.openers = format.openers
        bare_prefixes = (format.bare_prefix,) if format.bare_prefix else ()
        prefixes = self.openers if only_at_start else bare_prefixes
        # This is None once the reply's beginning has been judged, or if it does not matter.
        self._prefix_matcher = PrefixMatcher(*prefixes) if prefixes else None
        self._opener_matcher = StopMatcher(self.openers)
        self._section: _Section | None = None  # None outside a section of calls
        self._calls: list[ToolCall] = []
        # Trailing whitespace is held back, because it is dropped if a call follows.
        self._held_whitespace: list[str] = []
        self._ends_with_call = False

    def push(self, text: str) -> str:
        """Returns the new content, and keeps any completed calls for `take_calls`."""
        if self._prefix_matcher:
            if not self._prefix_matcher.push(text):
                return ""
            text = self._begin(self._prefix_matcher)

        content = ""
        while text:
            if self._section is None:
                content += self._release_content(self._opener_matcher.push(text))
                if not self._opener_matcher.matched_stop:
                    break
                text = self._opener_matcher.text_after_stop
                self._section = _Section(self._format, self._opener_matcher.matched_stop)
                self._opener_matcher = StopMatcher(self.openers)
            else:
                text_after_closer = self._section.push(text)
                if text_after_closer is None:
                    break
                content += self._close_section(self._section, closer=self._format.closer or "")
                text = text_after_closer
        return content

    def take_calls(self) -> list[ToolCall]:
        """Returns the calls that have been completed since it was last called."""
        calls = self._calls
        self._calls = []
        return calls

    def extract_calls(self, text: str) -> str:
        """Keeps the calls of a whole text that is no part of the content, and returns the rest."""
        parser = ToolParser(self._format, self._schemas)
        rest = parser.push(text) + parser.finish(cut_off=False)
        self._calls += parser.take_calls()
        return rest

    def finish(self, *, cut_off: bool, stop: str = "") -> str:
        """Returns the content that was held back. It may also complete a last section of calls.

        `cut_off` and `stop` are those of `ReplyParser.finish`.
        """
        if self._prefix_matcher:
            return self._prefix_matcher.flush()
        if self._section is None:
            content = self._release_content(self._opener_matcher.flush())
        else:  # A model may end its turn in place of the closer.
            cut_off = cut_off and not self._may_replace_closer(stop)
            content = self._close_section(self._section, closer="", cut_off=cut_off)
        if self._ends_with_call:
            return content
        return content + "".join(self._held_whitespace)

    def _may_replace_closer(self, stop: str) -> bool:
        """Returns whether a section that parses is complete, if the client's stop has ended it."""
        if not stop or isinstance(self._format.parse, SeparateCalls):
            return False  # Separate calls that are complete count in any case.
        return not self._format.is_open_ended or stop.strip() == self._format.closer

    def _begin(self, prefix: PrefixMatcher) -> str:
        """Acts on how the reply begins, and returns the text that is still to be parsed."""
        self._prefix_matcher = None
        self._held_whitespace = [prefix.leading_whitespace]
        if self._only_first:
            if not prefix.matched:
                self._opener_matcher = StopMatcher([])
        elif prefix.matched:
            self._section = _Section(self._format, opener="")
        return prefix.text

    def _close_section(self, section: _Section, closer: str, *, cut_off: bool = False) -> str:
        """Keeps the section's calls, and returns the text that belongs to none as content."""
        self._section = None
        content = []
        for part in self._parts(section, closer, cut_off=cut_off):
            if isinstance(part, str):
                content.append(self._release_content(part))
            else:
                self._calls.append(part)
                self._held_whitespace = []
                self._ends_with_call = True
        return "".join(content)

    def _parts(self, section: _Section, closer: str, *, cut_off: bool) -> Iterable[ToolCall | str]:
        parse = self._format.parse
        assert parse
        text = section.text
        with_opener = section.opener + text
        if isinstance(parse, SeparateCalls):
            markers = self._format.markers
            return separate_calls(with_opener, parse, self._schemas, markers, cut_off=cut_off)
        try:
            calls = [] if cut_off else parse(text.removesuffix(closer), self._schemas)
        except (ValueError, RecursionError):
            calls = []
        # Without an opener, the text may also be an answer in JSON.
        counts = section.opener or all(call.counts_without_marker(self._schemas) for call in calls)
        return calls if calls and counts else [with_opener]

    def _release_content(self, text: str) -> str:
        """Returns the text after any held whitespace, and holds back its own trailing part."""
        visible = text.rstrip()
        if not visible:
            self._held_whitespace.append(text)
            return ""
        content = "".join(self._held_whitespace) + visible
        self._held_whitespace = [text[len(visible) :]]
        self._ends_with_call = False
        return content
