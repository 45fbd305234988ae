"""Parses JSON request bodies within limits, and says what is wrong with a bad one.

A protocol declares its bodies as subclasses of `RequestBody`, and the objects inside them as
subclasses of `JsonObject`. The name and the docstring of each appear in the OpenAPI document.
"""

import asyncio
import codecs
import difflib
import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from pydantic_core import from_json

from kvrelay.errors import RequestError
from kvrelay.services.gateway.http_errors import MAX_QUOTED_CHARS, HttpError

Item = TypeVar("Item")
Result = TypeVar("Result")
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
# A list that stops at its first bad item. pydantic would otherwise describe every bad item of a
# huge body, while all streams wait.
Items = Annotated[list[Item], Field(fail_fast=True)]
# Fields that are not implemented, each with the values that ask for nothing and so are accepted.
UnsupportedFields = Mapping[str, tuple[Any, ...]]

# The parser holds the GIL. Its time and its memory grow with the number of values in a body, and
# not with the number of bytes, so the values are limited too.
_MAX_COMMAS = 1 << 21
_MAX_STRINGS = 1 << 19
_MAX_BRACKETS = 1 << 18
_MAX_KEYS = 1024

_LARGE_BODY_BYTES = 64 << 10
_HUGE_BODY_BYTES = 1 << 20

_MAX_UNKNOWN_FIELDS = 64  # that are examined in a request, and that are ever logged
_MAX_FIELD_NAME_CHARS = 64
_MAX_PROBLEM_CHARS = 400
_TYPO_SIMILARITY = 0.9
# pydantic's own messages for these errors speak of Python's types.
_MESSAGES_IN_JSON_TERMS = {
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "list_type": "Input should be a valid array",
}

logger = logging.getLogger(__name__)
_logged_unknown_fields: set[str] = set()
# A body takes many times its size while it is parsed, so each thread parses one at a time. Huge
# bodies have their own thread, so that they do not hold up an ordinary long prompt.
_large_body_thread = ThreadPoolExecutor(1, "large-bodies")
_huge_body_thread = ThreadPoolExecutor(1, "huge-bodies")


class JsonObject(BaseModel):
    """An object in a request. As in vLLM, null means the default, and unknown keys are ignored."""

    # pydantic shares a frozen object that is a field's default, and would copy any other.
    model_config = ConfigDict(frozen=True)

    unsupported_fields: ClassVar[UnsupportedFields] = {}
    # Fields whose keys the client chooses, and which get the same limit as the object's own keys.
    map_fields: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_and_drop_nulls(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        _check_key_count("the object", raw)
        for name in cls.map_fields:
            _check_key_count(name, raw.get(name))
        given = {name: value for name, value in raw.items() if value is not None}
        for name in cls.unsupported_fields.keys() & given.keys():
            value = given.pop(name)
            accepted = cls.unsupported_fields[name]
            if value not in accepted:
                exception = f", except as {json.dumps(accepted[0])}" if accepted else ""
                raise RequestError(f"The field {name} is not supported{exception}.", name)
        return given


class RequestBody(JsonObject, extra="allow"):
    """The outermost object. An unknown field is logged once, or refused if it looks like a typo."""

    # Fields that are known to have no bearing on the reply, and so are not worth a warning.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Fields of another protocol, each with its name in this one. They are refused with that name.
    renamed_fields: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_renamed_fields(cls, raw: Any) -> Any:
        for name, own_name in cls.renamed_fields.items():
            if isinstance(raw, dict) and raw.get(name):
                raise RequestError(f"This API has no field {name}. Use {own_name}.", own_name)
        return raw

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        # model_validate_json would build a tree of its own first, which takes as much memory again.
        if body.startswith(codecs.BOM_UTF8):
            body = body[len(codecs.BOM_UTF8) :]
        try:
            value = from_json(body)
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        try:
            parsed = cls.model_validate(value)
        except ValidationError as error:
            raise _first_problem(error) from None
        unknown_fields = (parsed.model_extra or {}).keys() - cls.ignored_fields
        for name in sorted(unknown_fields)[:_MAX_UNKNOWN_FIELDS]:
            cls._report_unknown_field(name[:_MAX_FIELD_NAME_CHARS])
        return parsed

    @classmethod
    def _report_unknown_field(cls, name: str) -> None:
        similar = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=_TYPO_SIMILARITY)
        if similar:
            message = f"The field {name} is not supported. Did you mean {similar[0]}?"
            raise RequestError(message, name)
        if name not in _logged_unknown_fields and len(_logged_unknown_fields) < _MAX_UNKNOWN_FIELDS:
            _logged_unknown_fields.add(name)
            logger.warning("A request has the unknown field %r, which is ignored.", name)


async def run_parser(parse: Callable[[bytearray], Result], body: bytearray) -> Result:
    """Returns `parse(body)`. A large body is parsed on a thread, so that streams go on."""
    if len(body) <= _LARGE_BODY_BYTES:
        return parse(body)

    def parse_and_free() -> Result:
        try:
            _check_value_counts(body)
            return parse(body)
        except (RequestError, HttpError) as error:
            # The error's frames and cause would hold the parsed body until a garbage collection.
            error.__context__ = None
            error.__traceback__ = None
            raise
        finally:
            body.clear()

    thread = _huge_body_thread if len(body) > _HUGE_BODY_BYTES else _large_body_thread
    return await asyncio.get_running_loop().run_in_executor(thread, parse_and_free)


def compact_json(value: Any) -> str:
    """Returns a part of a body as JSON text, for the router's fields that hold JSON."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _check_key_count(name: str, value: Any) -> None:
    if isinstance(value, dict) and len(value) > _MAX_KEYS:
        raise ValueError(f"{name} has more than {_MAX_KEYS} entries")


def _check_value_counts(body: bytearray) -> None:
    """Counts without parsing, so commas and brackets inside strings count too."""
    # A quote after a backslash is taken for an escaped one, which misses at most half of them.
    quotes = body.count(b'"') - body.count(b'\\"')
    for what, count, limit in [
        ("commas", body.count(b","), _MAX_COMMAS),
        ("strings", quotes // 2, _MAX_STRINGS),
        ("opening brackets", body.count(b"[") + body.count(b"{"), _MAX_BRACKETS),
    ]:
        if count > limit:
            raise HttpError(413, f"The body has {count} {what}, and the limit is {limit}.")


def _first_problem(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False)[0]
    field = ".".join(map(str, problem["loc"]))[:MAX_QUOTED_CHARS]
    message = problem["msg"].removeprefix("Value error, ")[:_MAX_PROBLEM_CHARS]
    message = _MESSAGES_IN_JSON_TERMS.get(problem["type"], message)
    return RequestError(f"{field or 'The body'}: {message}.", field or None)
