"""Looks up what a tool's JSON schema says about its arguments."""

from collections.abc import Collection, Iterator
from typing import Any

from kvrelay.text.schemas import target_of

_MAX_SUBSCHEMAS = 64  # A schema's references may run in a circle.


def lists_argument(tool_schema: Any, key: str) -> bool:
    """Returns whether the schema names this argument among its properties."""
    objects = _subschemas(tool_schema, [tool_schema])
    return any(_look_up(schema, "properties", key) is not None for schema in objects)


def fits_arguments(tool_schema: Any, keys: Collection[str]) -> bool:
    """Returns whether the schema lists all of these arguments, and requires no other."""
    required = _list_under(tool_schema, "required") if isinstance(tool_schema, dict) else []
    has_required = all(isinstance(key, str) and key in keys for key in required)
    return has_required and all(lists_argument(tool_schema, key) for key in keys)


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
        pending.append(target_of(schema, tool_schema))


def _look_up(value: Any, *path: str) -> Any:
    """Follows keys through nested objects, and returns None if one is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list_under(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
