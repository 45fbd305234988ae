"""GLM's format: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>

GLM-4.5 puts line ends between the tags, and 4.7 does not. A string has no quotes, so only the
tool's schema can tell "1" from 1.
"""

import json
import re
from typing import Any

from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas, json_value_end

_NAME = re.compile(r"[\w.:/-]+")
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", "t": "boolean", "f": "boolean"}
_MAX_SUBSCHEMAS = 64  # A schema's references may run in a circle.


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
        types = _allowed_types(_look_up(tool_schema, "properties", key), tool_schema)
        members.append(f"{_json_string(key)}: {_json_value(match[2], types)}")
        position = match.end()
    return [ToolCall(name, "{" + ", ".join(members) + "}")]


def _json_value(text: str, allowed_types: set[str]) -> str:
    """Returns the text if it is JSON and is not meant as a string, and otherwise quotes it."""
    stripped = text.strip()
    if "string" in allowed_types:
        fits_another_type = _apparent_type(stripped) in allowed_types
        if not fits_another_type or stripped.startswith('"'):
            return _json_string(text)
    try:
        is_json = json_value_end(stripped) == len(stripped)
    except ValueError:
        is_json = False
    return stripped if is_json else _json_string(text)


def _apparent_type(text: str) -> str:
    """Returns the type that the text has if it is JSON, and not a string."""
    if text == "null":
        return "null"
    return _TYPE_BY_FIRST_CHARACTER.get(text[:1], "number")


def _allowed_types(argument_schema: Any, tool_schema: Any) -> set[str]:
    """Returns the types that a schema names, in itself, its alternatives and its references."""
    types: set[str] = set()
    pending = [argument_schema]
    for _ in range(_MAX_SUBSCHEMAS):
        if not pending:
            break
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        declared = schema.get("type")
        types.update(map(str, declared if isinstance(declared, list) else [declared]))
        constants = [*_list_under(schema, "enum"), schema.get("const")]
        if any(isinstance(constant, str) for constant in constants):
            types.add("string")
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _list_under(schema, keyword)
        reference = schema.get("$ref")
        if isinstance(reference, str):
            path = reference.split("/")[1:]  # as in #/$defs/City
            pending.append(_look_up(tool_schema, *path))
    if "integer" in types:
        types.add("number")
    return types


def _look_up(value: Any, *path: str) -> Any:
    """Follows keys through nested objects, and returns None if one is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list_under(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


FORMAT = ToolFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    parse=_parse,
    quotes=("<arg_value>", "</arg_value>"),
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
