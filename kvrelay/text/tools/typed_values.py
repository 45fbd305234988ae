"""Turns arguments that a model writes without a type into JSON, as the tool's schema says."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kvrelay.text.tools.format import json_value_end

_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", "t": "boolean", "f": "boolean"}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MAX_SUBSCHEMAS = 64  # A schema's references may run in a circle.


def typed_json(text: str, allowed_types: set[str]) -> str:
    """Returns the text if it is JSON and is not meant as a string, and otherwise quotes it."""
    stripped = text.strip()
    if "string" in allowed_types:
        fits_another_type = _apparent_type(stripped) in allowed_types
        if not fits_another_type or stripped.startswith('"'):
            return json_string(text)
    try:
        is_json = json_value_end(stripped) == len(stripped)
    except ValueError:
        is_json = False
    return stripped if is_json else json_string(text)


def typed_json_or_constant(text: str, allowed_types: set[str]) -> str:
    """Also takes Python's True, False and None, which some chat templates teach their model."""
    constant = _PYTHON_CONSTANTS.get(text.strip())
    if constant and ("string" not in allowed_types or _apparent_type(constant) in allowed_types):
        return constant
    return typed_json(text, allowed_types)


def _apparent_type(text: str) -> str:
    """Returns the type that the text has if it is JSON, and not a string."""
    if text == "null":
        return "null"
    return _TYPE_BY_FIRST_CHARACTER.get(text[:1], "number")


def may_have_argument(tool_schema: Any, key: str) -> bool:
    """Returns whether the schema describes this argument, or lists none."""
    objects = _subschemas(tool_schema, [tool_schema])
    lists_arguments = any(schema.get("properties") for schema in objects)
    return not lists_arguments or bool(_argument_schemas(tool_schema, key))


def argument_types(tool_schema: Any, key: str) -> set[str]:
    """Returns the types that an argument's schemas name."""
    types: set[str] = set()
    for schema in _subschemas(tool_schema, _argument_schemas(tool_schema, key)):
        declared = schema.get("type", [])
        types.update(map(str, declared if isinstance(declared, list) else [declared]))
        constants = [*_list_under(schema, "enum"), schema.get("const")]
        if any(isinstance(constant, str) for constant in constants):
            types.add("string")
    if "integer" in types:
        types.add("number")
    return types


def _argument_schemas(tool_schema: Any, key: str) -> list[Any]:
    """Returns the schemas that list an argument, or else those for arguments that are not listed.

    A client's regex may take any time, so each of `patternProperties` is taken to match.
    """
    listed = []
    unlisted = []
    for schema in _subschemas(tool_schema, [tool_schema]):
        if (own := _look_up(schema, "properties", key)) is not None:
            listed.append(own)
        if isinstance(additional := schema.get("additionalProperties"), dict):
            unlisted.append(additional)
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            unlisted += by_pattern.values()
    return listed or unlisted


def _subschemas(tool_schema: Any, schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields the schemas, their alternatives and what they refer to in the tool's schema."""
    pending = list(schemas)
    for _ in range(_MAX_SUBSCHEMAS):
        if not pending:
            break
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _list_under(schema, keyword)
        reference = schema.get("$ref")
        if isinstance(reference, str):
            path = reference.split("/")[1:]  # as in #/$defs/City
            pending.append(_look_up(tool_schema, *path))


def _look_up(value: Any, *path: str) -> Any:
    """Follows keys through nested objects, and returns None if one is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list_under(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_object(members: Mapping[str, str]) -> str:
    """Joins values that are JSON already, so that numbers keep the model's own spelling."""
    written = (f"{json_string(key)}: {value}" for key, value in members.items())
    return "{" + ", ".join(written) + "}"
