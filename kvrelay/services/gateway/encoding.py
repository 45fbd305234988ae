"""Encodes large JSON a little at a time.

A long array is given as an iterator, whose items are made only when they are written. So a reply
never exists whole, either as Python objects or as text.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from pydantic_core import to_json

Json = dict[str, Any]
JsonEncoder = Callable[[Json], Iterator[bytes]]  # `in_parts` or `at_once`

_BATCH_BYTES = 32 << 10  # about how much of a long array is encoded in one call
_MAX_BATCH_GROWTH = 4
_CHUNK_BYTES = 64 << 10


def in_parts(value: Any, *, ensure_ascii: bool = False) -> Iterator[bytes]:
    """Yields parts that add up to what `to_json` gives."""
    if isinstance(value, dict):
        yield b"{"
        for position, (name, member) in enumerate(value.items()):
            separator = b"," if position else b""
            yield separator + to_json(name) + b":"
            yield from in_parts(member, ensure_ascii=ensure_ascii)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for position, item in enumerate(value):
            if position:
                yield b","
            yield from in_parts(item, ensure_ascii=ensure_ascii)
        yield b"]"
    elif isinstance(value, Iterator):
        yield from _array_in_batches(value, ensure_ascii=ensure_ascii)
    else:
        yield to_json(value, ensure_ascii=ensure_ascii)


def at_once(value: Any) -> Iterator[bytes]:
    """Yields the JSON as one part, which is quicker than `in_parts` for a small value."""
    yield to_json(value)


def in_chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small parts and splits large ones, into sizes that suit a socket."""
    pending = bytearray()
    for part in parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            pending += part[start : start + _CHUNK_BYTES]
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def _array_in_batches(items: Iterator[Any], *, ensure_ascii: bool) -> Iterator[bytes]:
    yield b"["
    separator = b""
    batch_size = 1
    while batch := list(islice(items, batch_size)):
        without_brackets = to_json(batch, ensure_ascii=ensure_ascii)[1:-1]
        yield separator + without_brackets
        separator = b","
        # An item may be one token id, or a token with a thousand top logprobs. So the size of the
        # next batch follows from the bytes of this one.
        fitting_items = batch_size * _BATCH_BYTES // len(without_brackets)
        batch_size = max(1, min(fitting_items, _MAX_BATCH_GROWTH * batch_size))
    yield b"]"
