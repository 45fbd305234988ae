"""The formats that put a call and each of its arguments between tags. Values are not escaped.

Qwen3-Coder and Qwen3.5, with a line end after each tag and each value:
    <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
MiniMax-M2:
    <minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke>...
DeepSeek-V3.2 writes MiniMax's inner tags with a token of its own, DSML, before each tag's name. It
also says whether a value is a string. In the other two, only the tool's schema can tell.
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.tagged import Key, TaggedArguments

DSML = "\uff5cDSML\uff5c"

_NAME = re.compile(r"""[^<>"'\n]*""")
_TYPES_BY_ATTRIBUTE = {
    'string="true"': {"string"},
    'string="false"': {"object", "array", "number", "boolean", "null"},
}


def _read_name(scanner: Scanner) -> Reading[str]:
    """Reads what follows a tag's "=". The quotes are optional in every format."""
    yield from scanner.accept('"', "'")
    name = (yield from scanner.take(_NAME)).strip()
    yield from scanner.accept('"', "'")
    if not name:
        raise MalformedError
    return name


class _XmlCalls(TaggedArguments):
    def read_call(self, scanner: Scanner, call: Call) -> Reading[None]:
        yield from scanner.expect(call.format.call_opener)
        name = yield from _read_name(scanner)
        yield from scanner.expect(">")
        if not (call.is_marked and name in call.schemas):
            # Prose may mention the tag, but then no other tag follows it.
            yield from scanner.blanks()
            if not (yield from scanner.looking_at(self._key_start, call.format.call_closer)):
                raise MalformedError
        call.begin(name)
        yield from self.copy_arguments(scanner, call)

    def read_key(self, scanner: Scanner) -> Reading[Key]:
        yield from scanner.expect(self._key_start)
        name = yield from _read_name(scanner)
        attribute = yield from scanner.accept_after_blanks(*_TYPES_BY_ATTRIBUTE)
        yield from scanner.expect(">")
        return Key(name, _TYPES_BY_ATTRIBUTE.get(attribute))


def _format(
    *,
    section: str,
    call: str,
    argument: str,
    before_name: str,
    own_lines: bool = False,
    inner_markers: tuple[str, ...] = (),
) -> ToolFormat:
    calls = _XmlCalls(f"<{argument}{before_name}", f"</{argument}>", own_lines=own_lines)
    return ToolFormat(
        read_call=calls.read_call,
        openers=(f"<{section}>",),
        closer=f"</{section}>",
        call_opener=f"<{call}{before_name}",
        call_closer=f"</{call}>",
        inner_markers=inner_markers,
    )


QWEN = _format(
    section="tool_call", call="function", argument="parameter", before_name="=", own_lines=True
)
MINIMAX = _format(
    section="minimax:tool_call", call="invoke", argument="parameter", before_name=" name="
)
DEEPSEEK_V32 = _format(
    section=f"{DSML}function_calls",
    call=f"{DSML}invoke",
    argument=f"{DSML}parameter",
    before_name=" name=",
    inner_markers=(DSML,),
)
