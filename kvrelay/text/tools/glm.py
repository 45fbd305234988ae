"""GLM's format: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>

GLM-4.5 puts line ends between the tags, and 4.7 does not.
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.tagged import Key, TaggedArguments

_KEY_START = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE_START = "<arg_value>"
_VALUE_END = "</arg_value>"
_UP_TO_TAG = re.compile(r"[^<\n]*")
_NAME = re.compile(r"[^\s<]*")
_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]+")


class _GlmArguments(TaggedArguments):
    may_hold_end_tag = False  # Its tags are tokens of their own, which no ordinary text has.

    def read_key(self, scanner: Scanner) -> Reading[Key]:
        """Any one of the three tags may be missing."""
        has_start = yield from scanner.accept(_KEY_START)
        name = (yield from scanner.take(_UP_TO_TAG)).strip()
        has_end = yield from scanner.accept_after_blanks(_KEY_END)
        has_value_start = yield from scanner.accept_after_blanks(_VALUE_START)
        if not name or [has_start, has_end, has_value_start].count("") > 1:
            raise MalformedError
        if not has_value_start:
            yield from scanner.accept("\n")
        return Key(name)


_ARGUMENTS = _GlmArguments(_KEY_START, _VALUE_END)


def _read_call(scanner: Scanner, call: Call) -> Reading[None]:
    name = yield from scanner.take(_NAME)
    yield from scanner.blanks()
    if (yield from scanner.looking_at(_KEY_START)):
        is_call = name in call.schemas or bool(_PLAUSIBLE_NAME.fullmatch(name))
    else:  # Only an offered name tells a call from "<tool_call> and </tool_call>".
        is_call = name in call.schemas and (
            yield from _ARGUMENTS.is_at_argument_or_end(scanner, call)
        )
    if not is_call:
        raise MalformedError
    call.begin(name)
    yield from _ARGUMENTS.copy_arguments(scanner, call)


FORMAT = ToolFormat(
    read_call=_read_call,
    openers=("<tool_call>",),
    closer="</tool_call>",
    inner_markers=(_KEY_START, _KEY_END, _VALUE_START, _VALUE_END),
)
