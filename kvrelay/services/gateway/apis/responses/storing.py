"""Stores a response before its client sees the end of it, so that the next turn finds it."""

from collections.abc import Iterator, Mapping

from kvrelay.directory.records import State
from kvrelay.errors import UnavailableError
from kvrelay.proto.v1.inference_pb2 import Usage
from kvrelay.services.gateway import encoding
from kvrelay.services.gateway.apis.responses.formatter import (
    MAX_STREAMED_LOGPROBS,
    ResponsesFormatter,
)
from kvrelay.services.gateway.apis.responses.requests import ReplyOptions
from kvrelay.services.gateway.apis.responses.store import ITEMS, ResponseRecord, items_json
from kvrelay.services.gateway.buffered import BufferedChoice
from kvrelay.services.gateway.detached import DetachedTasks
from kvrelay.services.gateway.encoding import JsonEncoder
from kvrelay.services.gateway.http_errors import HttpError, as_http_error
from kvrelay.services.gateway.protocol import RouterAccess

DELETED_MESSAGE = "The response was deleted while it ran, or Redis has lost it."


class StorableFormatter(ResponsesFormatter):
    """What the formatters of all stored responses share."""

    def __init__(self, request_id: str, options: ReplyOptions, model: str) -> None:
        super().__init__(request_id, options)
        self.is_stored = True
        self.model = model  # The record shows it until the first output.

    async def finish_record(self, record: ResponseRecord) -> State:
        output = ITEMS.validate_python([item.to_json() for item in self._items])
        return await record.finish(self.response_json(), items_json(output))


class ForegroundFormatter(StorableFormatter):
    """Formats a response whose client waits for it.

    Most clients leave `store` out, and never use the store. So if it fails them, they still get
    their reply, with `store: false`. A client that asked for it, or is in a chain, gets an error.
    """

    def __init__(
        self, request_id: str, options: ReplyOptions, model: str, *, must_store: bool
    ) -> None:
        super().__init__(request_id, options, model)
        self._must_store = must_store
        self._failure: HttpError | None = None
        self._unfinished: ResponseRecord | None = None
        self._detached: DetachedTasks

    async def begin(self, router: RouterAccess, input_json: bytes) -> None:
        """Writes the input at once, so that a failure costs no generation."""
        assert router.records
        self._detached = router.detached
        record = ResponseRecord(router.records, self.response_id)
        try:
            await record.begin(self.response_json(), input_json, on_stop=lambda state: None)
        except UnavailableError as error:
            self._give_up(as_http_error(error))
        else:
            self._unfinished = record
        self._raise_failure()

    async def before_closing(self, usages: Mapping[int, Usage]) -> None:
        await self._finish_record()

    def closing_events(self, usages: Mapping[int, Usage]) -> bytes:
        if self._failure:
            return self.error_events(self._failure)
        return super().closing_events(usages)

    async def before_whole_reply(self, choices: Mapping[int, BufferedChoice]) -> None:
        super().whole_reply(choices, encoding.at_once)  # This settles the items, and encodes none.
        # Like a stream's last event, a record is made in one go.
        if self._tokens.logprob_count > MAX_STREAMED_LOGPROBS:
            self._give_up(too_many_logprobs())
        else:
            await self._finish_record()
        self._raise_failure()

    def whole_reply(
        self, choices: Mapping[int, BufferedChoice], encode: JsonEncoder
    ) -> Iterator[bytes]:
        return self._response_in_parts(encode)

    def close(self) -> None:
        if record := self._unfinished:
            record.release()
            self._detached.start(record.discard())

    async def _finish_record(self) -> None:
        record = self._unfinished
        if record is None:
            return
        try:
            state = await self.finish_record(record)
        except UnavailableError as error:
            self._give_up(as_http_error(error))
            return
        if state is State.FINISHED:
            record.release()
            self._unfinished = None
        else:
            self._give_up(HttpError(503, DELETED_MESSAGE))

    def _give_up(self, error: HttpError) -> None:
        self.is_stored = False
        if self._must_store:
            self._failure = error

    def _raise_failure(self) -> None:
        if self._failure:
            # The traceback of the stored error would refer back to this object, in a cycle.
            raise self._failure.copy()


def too_many_logprobs() -> HttpError:
    message = (
        f"A stored response holds at most {MAX_STREAMED_LOGPROBS} logprobs. "
        "Lower top_logprobs, or send store: false."
    )
    return HttpError(400, message, param="top_logprobs")
