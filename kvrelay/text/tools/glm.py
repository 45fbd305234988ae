"""GLM's format: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>

GLM-4.5 puts line ends between the tags, and 4.7 does not. A string has no quotes, so only the
tool's schema can tell "1" from 1.
"""

import re

from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas
from kvrelay.text.tools.typed_values import argument_types, json_string, typed_json

_NAME = re.compile(r"[\w.:/-]+")
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)


def _parse(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    before_tags, _, _ = text.partition("<")
    name = before_tags.strip()
    if not _NAME.fullmatch(name) and name not in schemas:
        raise ValueError("not a name")
    tool_schema = schemas.get(name)

    members = []
    position = len(before_tags)
    while position < len(text):
        match = _ARGUMENT.match(text, position)
        if match is None:
            raise ValueError("not an argument")
        key = match[1].strip()
        types = argument_types(tool_schema, key)
        members.append(f"{json_string(key)}: {typed_json(match[2], types)}")
        position = match.end()
    return [ToolCall(name, "{" + ", ".join(members) + "}")]


FORMAT = ToolFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    parse=_parse,
    is_open_ended=True,
    quotes=("<arg_value>", "</arg_value>"),
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
