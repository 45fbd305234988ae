"""Rewrites a client's JSON schema into the one that is enforced.

Every value that fits the result also fits the client's schema. The result differs in three ways:

- An object takes only the keys that it lists, since a small model would invent more without end.
- Keywords that rule nothing out are removed, since llguidance refuses those that it does not know.
- Bounds are drawn in to what llguidance can compile.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_CHOICES = ("anyOf", "oneOf")
_COMBINATORS = ("allOf", *_CHOICES)
# llguidance does not enforce these, but the keys that they name have to stay possible.
_CONDITIONALS = ("if", "then", "else")
_DEPENDENCIES = ("dependencies", "dependentSchemas", "dependentRequired")
# These keywords hold schemas of an object's members, of an array's items, or of definitions.
_MAPS_OF_MEMBERS = ("properties", "patternProperties")
_OTHER_MEMBERS = ("additionalProperties", "items", "prefixItems", "additionalItems")
_DEFINITIONS = ("$defs", "definitions")
_SHAPE_KEYWORDS = frozenset({*_MAPS_OF_MEMBERS, *_OTHER_MEMBERS, "required", "minProperties"})
_FIXED_VALUES = frozenset({"const", "enum"})
# With any of these, the schema's author has said which keys there may be.
_DECIDES_KEYS = _FIXED_VALUES | {"additionalProperties", "propertyNames"}
# Each keyword rules nothing out if it has one of these values.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "uniqueItems": (False,),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "not": (False,),
}
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, which has to fit an int64.
_LARGEST_LENGTH = 2**31 - 1
# Many schemas may join the same many parts. Past this much work, all objects stay open.
_MAX_VISITS = 100_000
# llguidance repeats a closed object's keys in each of its branches. Past this many, it stays open.
_MAX_REPEATED_KEYS = 1000


def enforceable(given: Mapping[str, Any]) -> Schema:
    root: Schema = json.loads(json.dumps(given))
    schemas = list(_all_schemas(root))
    _ObjectCloser(root).close(schemas)
    for schema in schemas:
        _remove_idle_keywords(schema)
        _draw_bounds_in(schema)
    return root


def _remove_idle_keywords(schema: Schema) -> None:
    for keyword in _IDLE_VALUES.keys() & schema.keys():
        if schema[keyword] in _IDLE_VALUES[keyword]:
            del schema[keyword]
    if schema.get("not") in ({}, True):  # No value fits. zod writes `undefined` so.
        del schema["not"]
        schema["enum"] = []


def _draw_bounds_in(schema: Schema) -> None:
    """Changes only bounds that are too wide, such as those of an int64 or a double."""
    for keyword, value in schema.items():
        if not isinstance(value, int | float):
            continue
        if keyword in ("maximum", "exclusiveMaximum"):
            schema[keyword] = min(value, _LARGEST_BOUND)
        elif keyword in ("minimum", "exclusiveMinimum"):
            schema[keyword] = max(value, -_LARGEST_BOUND)
        elif keyword in ("maxLength", "maxItems", "maxProperties"):
            schema[keyword] = min(value, _LARGEST_LENGTH)


class _ObjectCloser:
    """Adds `additionalProperties: false` to each object that lists its keys and allows no others.

    Several schemas may describe one value together, as under `allOf`. Closing each of these parts
    would rule out the other parts' keys. So the parts stay open, and the schema that joins them is
    closed over all their keys.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._stay_open: set[int] = set()  # by `id`
        self._visits_left = _MAX_VISITS

    def close(self, schemas: list[Schema]) -> None:
        # A reference by `$id` or `$anchor` is not followed, so its target's keys are unknown.
        if any("$ref" in schema and target_of(schema, self._root) is None for schema in schemas):
            return
        groups = [self._group_of(schema) for schema in schemas]
        for group in groups:
            self._keep_parts_open(group)
        if self._visits_left <= 0:
            return
        # All keys are found first, because closing one schema changes what it says about its keys.
        closing = [
            (group, _listed_keys(group)) for group in groups if id(group[0]) not in self._stay_open
        ]
        for (schema, *parts), keys in closing:
            if not keys:
                continue
            if parts and "allOf" not in schema and "patternProperties" not in schema:
                # llguidance orders keys as it meets them, and each branch has to keep its order.
                schema["allOf"] = [_closed({}, keys)]
            else:
                schema.update(_closed(schema, keys))

    def _group_of(self, schema: Schema) -> list[Schema]:
        """Returns the schema, followed by the parts that it joins, if it joins any."""
        if not self._joins_parts(schema):
            return [schema]
        return self._reachable([schema], through_members=False)

    def _joins_parts(self, schema: Schema) -> bool:
        """Returns False for a plain reference or choice, each of whose targets stands alone."""
        constraints = [
            *_schemas_in(schema.get("allOf")),
            *(keyword for keyword in ("$ref", *_CHOICES) if keyword in schema),
        ]
        has_own_shape = not _SHAPE_KEYWORDS.isdisjoint(schema)
        if len(constraints) > (0 if has_own_shape else 1) or any(_conditional_parts(schema)):
            return True
        # A value must fit only one branch of a oneOf. Closed branches may seem not to overlap,
        # though the client's do, unless a tag tells them apart.
        branches = [
            target_of(branch, self._root) or branch for branch in _schemas_in(schema.get("oneOf"))
        ]
        objects = [branch for branch in branches if _map_at(branch, "properties")]
        return len(objects) > 1 and not _have_distinct_tags(objects)

    def _keep_parts_open(self, group: list[Schema]) -> None:
        self._stay_open.update(id(part) for part in group[1:])
        # Two parts may also describe the same member, and then all below it is in parts too. So it
        # is beside a `const` or an `enum`, whose values may have any keys.
        seen_keys: set[str] = set()
        overlap = False
        for part in group:
            keys = _map_at(part, "properties").keys() | (part.keys() & {"items", "prefixItems"})
            overlap = overlap or not seen_keys.isdisjoint(keys)
            seen_keys |= keys
        if overlap or not _FIXED_VALUES.isdisjoint(group[0]):
            members = [member for part in group for member in _members_of(part)]
            self._stay_open.update(map(id, self._reachable(members, through_members=True)))

    def _reachable(self, starts: list[Schema], *, through_members: bool) -> list[Schema]:
        found: dict[int, Schema] = {}
        pending = starts[::-1]
        while pending and self._visits_left > 0:
            schema = pending.pop()
            self._visits_left -= 1 + len(_map_at(schema, "properties"))
            if id(schema) in found:
                continue
            found[id(schema)] = schema
            following = [*_schemas_in(target_of(schema, self._root)), *_branches_of(schema)]
            if through_members:
                following += _members_of(schema)
            pending += reversed(following)
        return list(found.values()) or starts


def target_of(schema: Schema, root: Schema) -> Schema | None:
    """Follows a `$ref` that is a JSON pointer into the root."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        try:
            if isinstance(target, list):
                target = target[int(step)]
            else:
                target = target[step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None  # llguidance names the bad reference.
    return target if isinstance(target, dict) else None


def _closed(schema: Schema, keys: list[str]) -> Schema:
    """Returns the keywords with which the schema takes only these keys."""
    own = _map_at(schema, "properties")
    return {"properties": {key: own.get(key, True) for key in keys}, "additionalProperties": False}


def _listed_keys(group: list[Schema]) -> list[str]:
    """Returns the keys to close an object over, in order, or none if it has to stay as it is."""
    keys = [key for part in group for key in _map_at(part, "properties")]
    if not keys:
        return []
    for part in group:
        fewest = part.get("minProperties")
        needs_more_keys = isinstance(fewest, int) and fewest > len(set(keys))
        part_has_patterns = part is not group[0] and "patternProperties" in part
        allows_unevaluated = part.get("unevaluatedProperties", False) is not False
        decides_keys = allows_unevaluated or not _DECIDES_KEYS.isdisjoint(part)
        if needs_more_keys or part_has_patterns or decides_keys:
            return []
    for part in group:
        keys += _strings_in(part.get("required"))
        for keyword in _DEPENDENCIES:
            for needed in _map_at(part, keyword).values():
                keys += _strings_in(needed)
    keys = list(dict.fromkeys(keys))
    branches = sum(len(_schemas_in(part.get(each))) for part in group for each in _CHOICES)
    return keys if branches * len(keys) <= _MAX_REPEATED_KEYS else []


def _have_distinct_tags(objects: list[Schema]) -> bool:
    """Returns whether a key that all require tells them apart, as in a discriminated union."""
    required = [set(_strings_in(schema.get("required"))) for schema in objects]
    for key in set.intersection(*required):
        tags = [_fixed_values(_map_at(schema, "properties").get(key)) for schema in objects]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            return True
    return False


def _fixed_values(schema: Any) -> set[str]:
    """Returns the values of a `const` or an `enum`, as JSON."""
    if not isinstance(schema, dict):
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return set(map(json.dumps, values)) if isinstance(values, list) else set()


def _all_schemas(root: Schema) -> Iterator[Schema]:
    pending = [root]
    seen: set[int] = set()  # by `id`
    while pending:
        schema = pending.pop()
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        pending += _schemas_in(target_of(schema, root))  # OpenAPI's are under `components`.
        pending += _branches_of(schema)
        pending += _members_of(schema)
        for keyword in _DEFINITIONS:
            pending += _schemas_in(list(_map_at(schema, keyword).values()))


def _branches_of(schema: Schema) -> Iterator[Schema]:
    for keyword in _COMBINATORS:
        yield from _schemas_in(schema.get(keyword))
    yield from _conditional_parts(schema)


def _conditional_parts(schema: Schema) -> Iterator[Schema]:
    for keyword in _CONDITIONALS:
        yield from _schemas_in(schema.get(keyword))
    for keyword in _DEPENDENCIES:
        yield from _schemas_in(list(_map_at(schema, keyword).values()))


def _members_of(schema: Schema) -> Iterator[Schema]:
    for keyword in _MAPS_OF_MEMBERS:
        yield from _schemas_in(list(_map_at(schema, keyword).values()))
    for keyword in _OTHER_MEMBERS:
        yield from _schemas_in(schema.get(keyword))


def _map_at(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _strings_in(value: Any) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _schemas_in(value: Any) -> list[Schema]:
    """Returns the schemas in a list, or a single one. Booleans and mistakes need no rewriting."""
    values = value if isinstance(value, list) else [value]
    return [schema for schema in values if isinstance(schema, dict)]
