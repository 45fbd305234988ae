"""GLM: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>

4.5 puts line ends between the parts, and 4.7 does not. A string has no quotes, so only the tool's
schema can tell "1" from 1.
"""

import json
import re
from typing import Any

from kvrelay.text.tools.format import Schemas, ToolCall, ToolFormat, json_value_end

_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", "t": "boolean", "f": "boolean"}


def _parse(text: str, schemas: Schemas) -> list[ToolCall]:
    at = len(text.partition("<")[0])
    name = text[:at].strip()
    if not re.fullmatch(r"[\w.:/-]+", name) and name not in schemas:
        raise ValueError("not a name")
    root = schemas.get(name)
    members = []
    while at < len(text):
        if not (match := _ARGUMENT.match(text, at)):
            raise ValueError("not an argument")
        key, at = match[1].strip(), match.end()
        types = _types(_at(root, "properties", key), root)
        members.append(f"{_quoted(key)}: {_value(match[2], types)}")
    return [ToolCall(name, "{" + ", ".join(members) + "}")]


def _value(text: str, types: set[str]) -> str:
    bare = text.strip()
    kind = "null" if bare == "null" else _TYPE_BY_FIRST_CHARACTER.get(bare[:1], "number")
    if "string" in types and (kind not in types or bare.startswith('"')):
        return _quoted(text)
    try:
        return bare if json_value_end(bare) == len(bare) else _quoted(text)
    except ValueError:
        return _quoted(text)


def _types(schema: Any, root: Any) -> set[str]:
    types, pending = set(), [schema]
    for _ in range(64):  # references may run in a circle
        if not pending:
            break
        if not isinstance(schema := pending.pop(), dict):
            continue
        named = schema.get("type")
        types |= {str(name) for name in (named if isinstance(named, list) else [named])}
        if any(isinstance(x, str) for x in (*_list(schema, "enum"), schema.get("const"))):
            types.add("string")
        pending += [x for key in ("anyOf", "oneOf", "allOf") for x in _list(schema, key)]
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(_at(root, *reference.split("/")[1:]))
    return types | {"number"} if "integer" in types else types


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


FORMAT = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    _parse,
    quotes=("<arg_value>", "</arg_value>"),
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
