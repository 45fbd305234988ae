"""The routes that read, cancel and delete a stored response."""

from collections.abc import Callable, Sequence
from functools import partial

from fastapi import FastAPI, Request, Response
from pydantic_core import from_json, to_json

from kvrelay.errors import RequestError
from kvrelay.services.gateway.apis.responses.history import needs_store
from kvrelay.services.gateway.apis.responses.input_items import (
    AdditionalToolsItem,
    FunctionCallItem,
    InputItem,
    MessageItem,
    ReasoningItem,
)
from kvrelay.services.gateway.apis.responses.store import (
    ResponseRecord,
    StoredResponse,
    not_found,
    run_sized,
)
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.notices import warn_once
from kvrelay.services.gateway.protocol import RouterAccess, Translated

_MAX_PAGE_ITEMS = 100
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}


def add_stored_routes(app: FastAPI, router: RouterAccess) -> None:
    """Query parameters are declared as strings, because FastAPI's own errors have another shape."""

    def record_of(response_id: str) -> ResponseRecord:
        if router.records is None:
            raise needs_store("This route")
        return ResponseRecord(router.records, response_id)

    async def read(
        http: Request,
        record: ResponseRecord,
        field: str,
        convert: Callable[[StoredResponse], Translated],
    ) -> Translated:
        stored = await record.read(field)
        if stored is None:
            raise not_found("response", record.response_id)
        if "include" in http.query_params or "include[]" in http.query_params:
            warn_once("A GET has include, which has no effect: a response is kept as it was made.")
        router.enlarge_body(http, stored.size_bytes)
        return await run_sized(stored.size_bytes, partial(convert, stored))

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(
        http: Request, response_id: str, stream: str = "false", starting_after: str = ""
    ) -> Response:
        record = record_of(response_id)
        if stream.lower() != "false" or starting_after:
            raise RequestError(
                "A stored response cannot be streamed again, because its events are not kept. "
                "Poll it without stream and starting_after.",
                "starting_after" if stream.lower() == "false" else "stream",
            )
        return router.send_json(await read(http, record, "response", StoredResponse.response_json))

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Json:
        if not await record_of(response_id).delete():
            raise not_found("response", response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(http: Request, response_id: str) -> Response:
        record = record_of(response_id)
        if not await read(http, record, "response", _is_background):
            raise RequestError("Only a response that has background: true can be cancelled.")
        await record.cancel()
        return router.send_json(await read(http, record, "response", StoredResponse.response_json))

    @app.get("/v1/responses/{response_id}/input_items")
    async def list_input_items(
        http: Request, response_id: str, after: str = "", limit: str = "20", order: str = "desc"
    ) -> Response:
        record = record_of(response_id)
        page_size = _page_size(limit)
        if order not in ("asc", "desc"):
            raise RequestError("order must be asc or desc.", "order")

        def page_json(stored: StoredResponse) -> bytes:
            items = _with_ids(response_id, stored.items("input"))
            page = _page(items if order == "asc" else items[::-1], after, page_size)
            return to_json(page, inf_nan_mode="null")

        return router.send_json(await read(http, record, "input", page_json))


def _is_background(stored: StoredResponse) -> bool:
    return bool(from_json(stored.response_json())["background"])


def _page_size(limit: str) -> int:
    if limit not in map(str, range(1, _MAX_PAGE_ITEMS + 1)):
        raise RequestError(f"limit must be a number from 1 to {_MAX_PAGE_ITEMS}.", "limit")
    return int(limit)


def _with_ids(response_id: str, items: Sequence[InputItem]) -> list[tuple[str, InputItem]]:
    """Gives each item an id by which history.py finds it again."""
    stem = response_id.removeprefix("resp_")
    return [
        (f"{_ID_PREFIXES[item.type]}_{stem}_in{index}", item) for index, item in enumerate(items)
    ]


def _page(items: Sequence[tuple[str, InputItem]], after: str, page_size: int) -> Json:
    start = 0
    if after:
        ids = [item_id for item_id, _ in items]
        if after not in ids:
            raise RequestError("after is not the id of one of this response's inputs.", "after")
        start = ids.index(after) + 1
    end = start + page_size
    listed = [{"id": item_id, **_as_listed(item)} for item_id, item in items[start:end]]
    return {
        "object": "list",
        "data": listed,
        "first_id": listed[0]["id"] if listed else None,
        "last_id": listed[-1]["id"] if listed else None,
        "has_more": end < len(items),
    }


def _as_listed(item: InputItem) -> Json:
    """Returns the API's full form of an item, which is stored in a short one."""
    fields = item.model_dump(by_alias=True, exclude_none=True)
    match item:
        case MessageItem(role="assistant"):
            fields["content"] = [{"type": "output_text", "text": item.content, "annotations": []}]
        case MessageItem():
            fields["content"] = [{"type": "input_text", "text": item.content}]
        case ReasoningItem():
            content = [{"type": "reasoning_text", "text": item.text}]
            fields = {"type": item.type, "summary": [], "content": content}
        case FunctionCallItem():
            fields["arguments"] = item.arguments_json
        case AdditionalToolsItem():
            return fields | {"role": "developer"}
    return {"status": "completed"} | fields
