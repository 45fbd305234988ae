"""Reads a JSON body within the limits, and says what is wrong with one."""

import asyncio
import difflib
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, ClassVar, Self, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from pydantic_core import from_json

from kvrelay.errors import RequestError
from kvrelay.services.gateway import uploads

Item = TypeVar("Item")
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
# pydantic would otherwise describe every bad item of a huge body, with all streams waiting.
Items = Annotated[list[Item], Field(fail_fast=True)]

# The parser holds the GIL, for a time that grows with the values and not with the bytes.
# So does the memory that it takes.
_MAX_COMMAS = 1 << 21
_MAX_STRINGS = 1 << 19
_MAX_BRACKETS = 1 << 18
_MAX_KEYS = 1024
_INLINE_BYTES = 64 << 10  # a larger body is handled on a thread, so that streams get turns
_HUGE_BYTES = 1 << 20
_MAX_WARNINGS = 64
_TYPO_LIKENESS = 0.9
_JSON_WORDING = {  # where pydantic would speak of Python's types
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "list_type": "Input should be a valid array",
}
_BOM = b"\xef\xbb\xbf"

logger = logging.getLogger(__name__)
_warned: set[str] = set()
# A body takes many times its size while it is parsed, so bodies take turns. Huge ones have a line
# of their own, and do not hold up an ordinary long prompt.
_large_bodies = ThreadPoolExecutor(1, "large-bodies")
_huge_bodies = ThreadPoolExecutor(1, "huge-bodies")


class JsonObject(BaseModel):
    """Takes null as the default, and ignores what it does not know, as vLLM does."""

    model_config = ConfigDict(frozen=True)  # so a default one is shared, and not copied each time
    # Fields that are not implemented, with the values that ask for nothing and so can be accepted.
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        for name, value in (("the object", raw), ("logit_bias", raw.get("logit_bias"))):
            if isinstance(value, dict) and len(value) > _MAX_KEYS:
                raise ValueError(f"{name} has more than {_MAX_KEYS} entries")
        given = {name: value for name, value in raw.items() if value is not None}
        for name in cls.unsupported_fields.keys() & given.keys():
            if given.pop(name) not in (allowed := cls.unsupported_fields[name]):
                unless = f", except as {json.dumps(allowed[0])}" if allowed else ""
                raise RequestError(f"The field {name} is not supported{unless}.", name)
        return given


class RequestBody(JsonObject, extra="allow"):
    ignored_fields: ClassVar[frozenset[str]] = (
        frozenset()
    )  # known, and with no bearing on the reply

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        # model_validate_json would build a tree of its own first, which takes as much memory again.
        try:
            value = from_json(body[len(_BOM) :] if body.startswith(_BOM) else body)
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        try:
            parsed = cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error) from None
        for name in sorted((parsed.model_extra or {}).keys() - cls.ignored_fields)[:_MAX_WARNINGS]:
            cls._note_unknown(name[:64])
        return parsed

    @classmethod
    def _note_unknown(cls, name: str) -> None:
        if meant := difflib.get_close_matches(name, cls.model_fields, 1, _TYPO_LIKENESS):
            raise RequestError(f"The field {name} is not supported. Did you mean {meant[0]}?", name)
        if name not in _warned and len(_warned) < _MAX_WARNINGS:
            _warned.add(name)
            logger.warning("A request has the unknown field %r, which is ignored.", name)


def _explain(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False)[0]
    field = ".".join(map(str, problem["loc"]))[:200]
    message = problem["msg"].removeprefix("Value error, ")[:400]
    message = _JSON_WORDING.get(problem["type"], message)
    return RequestError(f"{field or 'The body'}: {message}.", field or None)


async def read_body(http: Request, translate: Callable[[bytearray], Item]) -> Item:
    body = await http.scope[uploads.SCOPE_KEY].take(http.receive)
    if len(body) <= _INLINE_BYTES:
        return translate(body)

    def work() -> Item:
        try:
            _check_values(body)
            return translate(body)
        except (RequestError, HTTPException) as error:
            # Its frames and its cause hold the parsed body, until the next garbage collection.
            error.__context__ = None
            error.__traceback__ = None
            raise
        finally:
            body.clear()

    line = _huge_bodies if len(body) > _HUGE_BYTES else _large_bodies
    return await asyncio.get_running_loop().run_in_executor(line, work)


def _check_values(body: bytearray) -> None:
    """Counts without parsing, so commas and brackets inside strings count too."""
    # A quote after a backslash is taken for an escaped one, which misses at most half of them.
    quotes = body.count(b'"') - body.count(b'\\"')
    for what, count, most in [
        ("commas", body.count(b","), _MAX_COMMAS),
        ("strings", quotes // 2, _MAX_STRINGS),
        ("opening brackets", body.count(b"[") + body.count(b"{"), _MAX_BRACKETS),
    ]:
        if count > most:
            raise HTTPException(413, f"The body has {count} {what}, and the limit is {most}.")


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
