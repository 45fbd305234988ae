"""The stored form of a response, and a client's access to its own.

A record has these fields, beside the `state` and `lease` of directory/records.py. All but the first
are JSON, compressed with gzip.

    version    FORMAT_VERSION, in decimal
    response   the response object
    input      every item of the prompt but the instructions, with those of earlier responses
    output     the response's output as input items, once it has finished

So a record needs no other, and a chain of responses goes on when an earlier one is gone.
"""

import asyncio
import gzip
import hmac
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from kvrelay.directory.records import RecordStore, State
from kvrelay.errors import UnavailableError
from kvrelay.services.gateway.apis.responses.input_items import InputItem
from kvrelay.services.gateway.http_errors import MAX_QUOTED_CHARS, HttpError
from kvrelay.services.runtime.credentials import client_key

FORMAT_VERSION = 1
ITEMS = TypeAdapter(list[InputItem])
LOST_MESSAGE = "The gateway that ran this response has stopped, or has lost its link to Redis."

_LARGE_BYTES = 64 << 10
# These replace fields of a response whose own gateway did not write its end.
_ENDINGS = {
    State.CANCELLED: {"status": "cancelled"},
    State.LOST: {"status": "failed", "error": {"code": "server_error", "message": LOST_MESSAGE}},
}

Result = TypeVar("Result")
# Parsed items take many times the memory of their JSON, so large ones are handled one at a time.
_large_records_thread = ThreadPoolExecutor(1, "large-records")


@dataclass(frozen=True)
class StoredResponse:
    """Those fields of a record that were asked for."""

    state: State
    compressed: Mapping[str, bytes]

    @property
    def size_bytes(self) -> int:
        """The size of the JSON, which gzip notes in its last four bytes."""
        return sum(int.from_bytes(field[-4:], "little") for field in self.compressed.values())

    def response_json(self) -> bytes:
        stored = gzip.decompress(self.compressed["response"])
        ending = _ENDINGS.get(self.state)
        return to_json(from_json(stored) | ending) if ending else stored

    def items(self, field: str) -> list[InputItem]:
        if field not in self.compressed:
            return []
        return ITEMS.validate_python(from_json(gzip.decompress(self.compressed[field])))


class ResponseRecord:
    """The record of one response id, for the API key of the current request."""

    def __init__(self, records: RecordStore, response_id: str) -> None:
        self.response_id = response_id
        self._records = records
        self._has_begun = False
        # Another API key arrives at another name, and so finds nothing. No key is stored.
        self._name = hmac.new(client_key.get().encode(), response_id.encode(), "sha256").hexdigest()

    async def begin(
        self, response_json: bytes, input_json: bytes, on_stop: Callable[[State], object]
    ) -> None:
        fields = await _compress(response=response_json, input=input_json)
        fields["version"] = b"%d" % FORMAT_VERSION
        await self._records.begin(self._name, fields, on_stop)
        self._has_begun = True

    async def update(self, response_json: bytes) -> None:
        """Shows progress, if Redis takes it."""
        with suppress(UnavailableError):
            await self._records.update(self._name, await _compress(response=response_json))

    async def finish(self, response_json: bytes, output_json: bytes) -> State:
        fields = await _compress(response=response_json, output=output_json)
        return await self._records.finish(self._name, fields)

    def release(self) -> None:
        self._records.release(self._name)

    async def discard(self) -> None:
        """Deletes a record that will not be finished."""
        if self._has_begun:
            await self._records.discard(self._name)

    async def read(self, *field_names: str) -> StoredResponse | None:
        state, fields = await self._records.read(self._name, ["version", *field_names])
        if not fields:
            return None
        version = int(fields["version"])
        if version > FORMAT_VERSION:
            raise HttpError(
                409,
                f"The response {self.response_id} is stored in format {version}, and this gateway "
                f"reads up to format {FORMAT_VERSION}. Upgrade it to the kvrelay that stored it.",
            )
        compressed = {name: value for name, value in fields.items() if name != "version"}
        return StoredResponse(State.parse(state), compressed)

    async def cancel(self) -> None:
        await self._records.cancel(self._name)

    async def delete(self) -> bool:
        return await self._records.delete(self._name)


def not_found(
    kind: str, missing_id: str, param: str | None = None, code: str | None = None
) -> HttpError:
    message = (
        f"No {kind} has the id {missing_id[:MAX_QUOTED_CHARS]!r}. It may have expired "
        "(--response-store-ttl), have been deleted, or never have been stored."
    )
    return HttpError(404, message, param=param, code=code)


def items_json(items: Sequence[InputItem]) -> bytes:
    # `dump_json` would turn an infinite number into null, and so change the next turn's prompt.
    return to_json(ITEMS.dump_python(list(items), by_alias=True, exclude_none=True))


async def run_sized(size_bytes: int, work: Callable[[], Result]) -> Result:
    """Returns `work()`. Work on many bytes is done on a thread, so that streams go on."""
    if size_bytes <= _LARGE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_large_records_thread, work)


async def _compress(**fields: bytes) -> dict[str, bytes]:
    def compress_all() -> dict[str, bytes]:
        return {name: gzip.compress(value, compresslevel=1) for name, value in fields.items()}

    return await run_sized(sum(map(len, fields.values())), compress_all)
