"""Completes a request's input with what it names: an earlier response, and stored items."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from fastapi import Request

from kvrelay.directory.records import RecordStore, State
from kvrelay.errors import RequestError
from kvrelay.services.gateway.apis.responses.input_items import (
    CustomToolCallItem,
    FunctionCallItem,
    InputItem,
    ItemReference,
    MessageItem,
    ReasoningItem,
)
from kvrelay.services.gateway.apis.responses.requests import PromptFields
from kvrelay.services.gateway.apis.responses.store import (
    ResponseRecord,
    StoredResponse,
    items_json,
    not_found,
    run_sized,
)
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.notices import warn_once
from kvrelay.services.gateway.protocol import RouterAccess, Translated
from kvrelay.services.gateway.uploads import MAX_BODY_BYTES

Prompt = TypeVar("Prompt", bound=PromptFields)

# An item's id says where it is stored: `msg_HEX_2` is the third output item of `resp_HEX`, and
# `msg_HEX_in2` is the third item of its input.
_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})_(?P<input>in)?(?P<index>[0-9]{1,9})")


class _ItemList(NamedTuple):
    response_id: str
    field: str  # "input" or "output"


async def read_with_history(
    http: Request,
    router: RouterAccess,
    model: type[Prompt],
    translate: Callable[[Prompt], Translated],
) -> Translated:
    """Is like `router.read_body`, but `translate` gets a body whose `input` is complete."""
    records = router.records

    def translate_or_defer(body: Prompt) -> Translated | _History[Translated]:
        has_references = any(isinstance(item, ItemReference) for item in body.input)
        if not (body.previous_response_id or has_references):
            return translate(body)
        if records is None:
            return translate(_with_input(body, _input_without_store(body)))
        return _History(body, records, lambda items: translate(_with_input(body, items)))

    result = await router.read_body(http, model, translate_or_defer)
    if not isinstance(result, _History):
        return result
    size_bytes = await result.fetch(lambda more_bytes: router.enlarge_body(http, more_bytes))
    translated: Translated = await run_sized(size_bytes, result.translate)
    return translated


def needs_store(what: str, param: str | None = None) -> RequestError:
    return RequestError(f"{what} needs a server that has --response-store-ttl.", param)


class _History(Generic[Translated]):
    """The stored items that one request names."""

    def __init__(
        self,
        body: PromptFields,
        records: RecordStore,
        translate: Callable[[list[InputItem]], Translated],
    ) -> None:
        self._previous_id = body.previous_response_id
        self._input = body.input
        self._records = records
        self._translate = translate
        self._previous: StoredResponse | None = None
        self._fetched: dict[_ItemList, StoredResponse] = {}
        self._references = _locate_references(body.input)

    async def fetch(self, enlarge_body: Callable[[int], int]) -> int:
        """Reads the records, and returns the size of the request with them."""
        size_bytes = 0
        if self._previous_id:
            self._previous = await self._read_previous(self._previous_id)
            size_bytes = _check_size(enlarge_body(self._previous.size_bytes))
        for item_id, (item_list, _) in self._references.items():
            if item_list in self._fetched:
                continue
            record = ResponseRecord(self._records, item_list.response_id)
            stored = await record.read(item_list.field)
            if stored is None:
                raise not_found("item", item_id, "input")
            self._fetched[item_list] = stored
            size_bytes = _check_size(enlarge_body(stored.size_bytes))
        return size_bytes

    def translate(self) -> Translated:
        items = []
        if self._previous:
            items = self._previous.items("input") + self._previous.items("output")
        return self._translate([*items, *self._resolved_input()])

    async def _read_previous(self, response_id: str) -> StoredResponse:
        param = "previous_response_id"
        stored = await ResponseRecord(self._records, response_id).read("input", "output")
        if stored is None:
            raise not_found("response", response_id, param, "previous_response_not_found")
        if stored.state is State.RUNNING:
            raise RequestError(f"The response {response_id} has not finished yet.", param)
        return stored

    def _resolved_input(self) -> Iterator[InputItem]:
        lists = {where: stored.items(where.field) for where, stored in self._fetched.items()}
        referenced_bytes = 0
        for item in self._input:
            if not isinstance(item, ItemReference):
                yield item
                continue
            item_list, index = self._references[item.id]
            if index >= len(lists[item_list]):
                raise not_found("item", item.id, "input")
            found = lists[item_list][index]
            # A small body could otherwise name one large item many times.
            referenced_bytes = _check_size(referenced_bytes + len(items_json([found])))
            yield found


def _locate_references(items: Sequence[InputItem]) -> dict[str, tuple[_ItemList, int]]:
    """Returns the list that holds each item that is named, and its index in that list."""
    places = {}
    for item in items:
        if isinstance(item, ItemReference):
            match = _ITEM_ID.fullmatch(item.id)
            if match is None:
                raise not_found("item", item.id, "input")
            field = "input" if match["input"] else "output"
            places[item.id] = _ItemList(f"resp_{match['response']}", field), int(match["index"])
    return places


def _check_size(size_bytes: int) -> int:
    if size_bytes > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES >> 20} MiB"
        raise HttpError(413, f"With the stored items that it names, the body is over {limit}.")
    return size_bytes


def _with_input(body: Prompt, items: list[InputItem]) -> Prompt:
    return body.model_copy(update={"input": items})


def _input_without_store(body: PromptFields) -> list[InputItem]:
    """Leaves out the references that a conversation can do without. Any other is refused later.

    By default, Vercel's AI SDK sends a reply's reasoning and text back as references, and its calls
    in full. So its tool loop works without the reasoning and the remarks beside the calls. A whole
    answer is never left out.
    """
    if body.previous_response_id:
        raise needs_store("previous_response_id", "previous_response_id")
    kept: list[InputItem] = []
    for _, group in groupby(body.input, key=_may_be_of_a_reply):
        turn = list(group)
        has_call = any(isinstance(item, FunctionCallItem | CustomToolCallItem) for item in turn)
        spare_prefixes = ("rs_", "msg_") if has_call else ("rs_",)
        for item in turn:
            is_spare = isinstance(item, ItemReference) and item.id.startswith(spare_prefixes)
            if not is_spare:
                kept.append(item)
    if len(kept) < len(body.input):
        warn_once(
            "A request names earlier reasoning, or the text beside a tool call, by item_reference. "
            "Without --response-store-ttl, that is left out of the prompt. "
            "Clients send it in full with store: false."
        )
    return kept


def _may_be_of_a_reply(item: InputItem) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ItemReference | ReasoningItem | FunctionCallItem | CustomToolCallItem)
