"""The formats that put a call and each of its arguments between tags. Values are not escaped.

Qwen3-Coder and Qwen3.5, with a line end after each tag and each value:
    <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
MiniMax-M2:
    <minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke>...
DeepSeek-V3.2 writes MiniMax's inner tags with a token of its own, DSML, before each tag's name. It
also says whether a value is a string. In the other two, only the tool's schema can tell.
"""

import re
from typing import Any

from kvrelay.text.tools.format import (
    SeparateCalls,
    ToolCall,
    ToolFormat,
    ToolSchemas,
    expect,
    skip_whitespace,
)
from kvrelay.text.tools.typed_values import (
    argument_types,
    json_object,
    json_string,
    may_have_argument,
    typed_json_or_constant,
)

DSML = "\uff5cDSML\uff5c"

# The rest of a tag, after its "=". The quotes are optional in every format.
# The name gives no blanks back, which would take quadratic time in a tag that never ends.
_NAME = r"""["']?(?P<name>[^<>"'\n]++)["']?"""
_IS_STRING = r'(?:\s+string="(?P<is_string>true|false)")?'


class _Tags:
    """Reads calls in one format's tags."""

    def __init__(
        self,
        *,
        section: str,
        call: str,
        argument: str,
        before_name: str,
        values_have_own_lines: bool = False,
    ) -> None:
        self._opener = f"<{section}>"
        self._closer = f"</{section}>"
        self._call_begin = f"<{call}{before_name}"
        self._argument_end = f"</{argument}>"
        self._values_have_own_lines = values_have_own_lines

        argument_begin = f"<{argument}{before_name}"
        call_end = f"</{call}>|{self._closer}"  # A model may leave out the inner one.
        self._call_start = re.compile(rf"(?:{self._opener}\s*)?{self._call_begin}{_NAME}>")
        self._call_end = re.compile(call_end)
        self._argument_start = re.compile(f"{argument_begin}{_NAME}{_IS_STRING}>")
        self._argument_tag = re.compile(f"{argument_begin}|{self._argument_end}")
        self._after_argument = re.compile(rf"\s*(?:{argument_begin}|{call_end})")

    def format(self, *tokens: str) -> ToolFormat:
        """Returns the format. `tokens` are any parts of the tags that are tokens of their own."""
        begin = self._call_begin
        return ToolFormat(
            opener=self._opener,
            closer=None,  # A value may hold the closer, so only the reader can tell the end.
            parse=SeparateCalls(
                start=self._call_start, read=self._read, repair=self._repair, closer=self._closer
            ),
            # Prose that only mentions the opener goes on streaming. A model may also omit it.
            section_starts=(f"{self._opener}\n{begin}", self._opener + begin, begin),
            inner_markers=(self._closer, *tokens),
        )

    def _read(self, text: str, start: int, schemas: ToolSchemas) -> tuple[ToolCall, int]:
        """Reads a call whose tags are balanced. A value may then hold whole calls of its own."""
        head = expect(self._call_start, text, start)
        name = head["name"].strip()
        members = {}
        position = skip_whitespace(text, head.end())
        while not (call_end := self._call_end.match(text, position)):
            argument = expect(self._argument_start, text, position)
            value_end = self._value_end(text, argument.end())
            value = text[argument.end() : value_end]
            members[argument["name"].strip()] = self._json(argument, value, schemas.get(name))
            position = skip_whitespace(text, value_end + len(self._argument_end))
        return ToolCall(name, json_object(members)), call_end.end()

    def _value_end(self, text: str, start: int) -> int:
        depth = 0
        for tag in self._argument_tag.finditer(text, start):
            if tag[0] != self._argument_end:
                depth += 1
            elif depth:
                depth -= 1
            elif self._after_argument.match(text, tag.end()):
                return tag.start()
        raise ValueError("a value has no end")

    def _repair(self, text: str, start: int, schemas: ToolSchemas) -> tuple[ToolCall, int]:
        """Reads a call that lacks an argument's end tag, or has a start tag inside a value."""
        head = expect(self._call_start, text, start)
        name = head["name"].strip()
        schema = schemas.get(name)
        first = expect(self._argument_start, text, skip_whitespace(text, head.end()))
        arguments = {first["name"].strip(): first}
        for argument in self._argument_start.finditer(text, first.end()):
            key = argument["name"].strip()
            if key not in arguments and may_have_argument(schema, key):
                arguments[key] = argument

        _, *later = arguments.values()
        last = later[-1] if later else first
        after_values = max(last.end(), text.rfind(self._argument_end))
        call_end = self._call_end.search(text, after_values)
        if call_end is None:
            raise ValueError("the call has no end")
        ends = [tag.start() for tag in (*later, call_end)]
        members = {}
        for (key, argument), end in zip(arguments.items(), ends, strict=True):
            written = text[argument.end() : end]
            value, end_tag, _ = written.rpartition(self._argument_end)
            if not end_tag:
                value = written if self._values_have_own_lines else written.removesuffix("\n")
            members[key] = self._json(argument, value, schema)
        return ToolCall(name, json_object(members)), call_end.end()

    def _json(self, argument: re.Match[str], value: str, schema: Any) -> str:
        if self._values_have_own_lines:
            value = value.removeprefix("\n").removesuffix("\n")
        match argument["is_string"]:
            case "true":
                return json_string(value)
            case "false":
                return typed_json_or_constant(value, set())
        return typed_json_or_constant(value, argument_types(schema, argument["name"].strip()))


QWEN = _Tags(
    section="tool_call",
    call="function",
    argument="parameter",
    before_name="=",
    values_have_own_lines=True,
).format()
MINIMAX = _Tags(
    section="minimax:tool_call", call="invoke", argument="parameter", before_name=" name="
).format()
DEEPSEEK_V32 = _Tags(
    section=f"{DSML}function_calls",
    call=f"{DSML}invoke",
    argument=f"{DSML}parameter",
    before_name=" name=",
).format(DSML)
