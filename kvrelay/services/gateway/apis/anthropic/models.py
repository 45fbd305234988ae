"""The model list in Anthropic's form. It has the path of OpenAI's, and a header picks one."""

from collections.abc import Callable
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.routing import Match, Route
from starlette.types import Scope

from kvrelay.services.gateway import http_errors
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import MAX_QUOTED_CHARS, HttpError
from kvrelay.services.gateway.protocol import RouterAccess

PATH = "/v1/models"
VERSION_HEADER = b"anthropic-version"  # Every client of Anthropic's API has to send this.


class _RouteForAnthropicClients(Route):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match is not Match.NONE and VERSION_HEADER in dict(scope["headers"]):
            return match, child_scope
        return Match.NONE, {}


def add_routes(
    app: FastAPI, router: RouterAccess, error_response: Callable[[HttpError, str], Response]
) -> None:
    started_at = datetime.now(UTC).isoformat(timespec="seconds")

    async def models(http: Request) -> Response:
        name = http.path_params.get("name")
        try:
            cards = await _model_cards(router, started_at)
            return JSONResponse(_page(cards) if name is None else _card_named(name, cards))
        except http_errors.EXPECTED as error:  # The path would give it OpenAI's shape.
            return error_response(http_errors.as_http_error(error), router.request_id(http))

    # The first route that matches is taken, so these go in front of OpenAI's.
    for path in (PATH, PATH + "/{name:path}"):
        app.router.routes.insert(0, _RouteForAnthropicClients(path, models))


async def _model_cards(router: RouterAccess, created_at: str) -> list[Json]:
    info = await router.model_info()
    return [
        {
            "type": "model",
            "id": name,
            "display_name": name,
            "created_at": created_at,
            "lifecycle": "active",
            "max_input_tokens": info.max_model_len,
            "max_tokens": info.max_model_len,
        }
        for name in (info.name, *info.aliases)
    ]


def _page(cards: list[Json]) -> Json:
    first_id = cards[0]["id"]
    last_id = cards[-1]["id"]
    return {"data": cards, "has_more": False, "first_id": first_id, "last_id": last_id}


def _card_named(name: str, cards: list[Json]) -> Json:
    for card in cards:
        if card["id"] == name:
            return card
    raise HttpError(404, f"The model {name[:MAX_QUOTED_CHARS]!r} does not exist.")
