"""The server that answers a batch. Requests outlast its overloads and its short absences."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NoReturn

import httpx

from kvrelay.batch.lines import Request
from kvrelay.batch.rows import Reply
from kvrelay.batch.throttle import Throttle
from kvrelay.errors import StartError

_PROBE_INTERVAL_S = 0.5
_PROBE_TIMEOUT_S = 10.0
_DEFAULT_RETRY_AFTER_S = 1
_MAX_RETRY_AFTER_S = 60
_MAX_QUOTED_CHARS = 300
# A request that fails this often, although the server was ready each time, may be the cause.
_MAX_ATTEMPTS = 4
# After this many lines in a row were given up for 429s, the server is to blame and not the lines.
_MAX_LINES_GIVEN_UP = 64
_WORTH_RETRYING = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
# These are about the client, so every other line would get them too.
_NOT_ADMITTED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(repr=False)
    # Only a private cluster has this. It returns whether the cluster has ended for good.
    has_ended: Callable[[], bool] | None = None

    def client_settings(self) -> dict[str, Any]:
        headers = {b"authorization": f"Bearer {self.key}".encode()} if self.key else {}
        return {
            "base_url": self.url,
            "headers": headers,
            "follow_redirects": False,
            "trust_env": self.has_ended is None,  # No proxy may get a private cluster's requests.
        }


def served_model(endpoint: Endpoint) -> str:
    """Returns the name of a running server's model. This also tries the address and the key."""
    try:
        with httpx.Client(**endpoint.client_settings(), timeout=_PROBE_TIMEOUT_S) as client:
            response = client.get("/v1/models")
    except (httpx.RequestError, httpx.InvalidURL) as error:
        raise StartError(
            f"No answer from {endpoint.url}: {_describe(error)}. "
            "Start `kvrelay serve`, or give --model to run the batch on a private cluster."
        ) from None
    match _json_object(response):
        case {"data": [{"id": str(name)} as card, *_]}:
            return str(card.get("root") or name)
    raise _refusal(response)


class Server:
    """`watch` must run beside the calls of `send`."""

    def __init__(
        self, endpoint: Endpoint, max_inflight: int, patience_s: float, say: Callable[[str], None]
    ) -> None:
        self._endpoint = endpoint
        self._patience_s = patience_s
        self._say = say
        self._throttle = Throttle(max_inflight)
        self._tls = httpx.create_ssl_context()
        # httpx searches a client's whole pool for every request, which is slow with a thousand
        # connections. So each request in flight has a client of its own.
        self._idle_clients: list[httpx.AsyncClient] = []
        self._next_probe_succeeded = asyncio.Event()
        self._heard_at_s = time.monotonic()
        self._has_been_overloaded = False
        # These two start again with each request that the server takes.
        self._full_since_s: float | None = None
        self._lines_given_up = 0

    async def send(self, request: Request) -> Reply:
        """Raises StartError if the server would take no request of this client's."""
        attempts = 0
        while True:
            async with self._throttle.turn() as turn:
                reply, retry_after_s = await self._post(request)
                if reply.status == HTTPStatus.TOO_MANY_REQUESTS:
                    self._note_overload()
                    if self._stays_full:
                        return self._give_up(reply)
                    self._throttle.slow_down(turn)
                    await asyncio.sleep(retry_after_s)  # Meanwhile no other request gets the turn.
                    continue
                if reply.status not in _WORTH_RETRYING:
                    self._heard_at_s = time.monotonic()
                    self._full_since_s = None
                    self._lines_given_up = 0
                    self._throttle.speed_up()
                    return reply
                self._throttle.slow_down(turn)
                await self._next_probe_succeeded.wait()
            attempts += 1
            if attempts == _MAX_ATTEMPTS:
                return reply

    async def watch(self) -> NoReturn:
        """Raises StartError once the server has been away for too long.

        Requests have no timeout, since a reply may take any time. This notices a server that hangs.
        """
        patience_s = self._patience_s
        was_ready = True
        while True:
            await asyncio.sleep(_PROBE_INTERVAL_S)
            if self._endpoint.has_ended and self._endpoint.has_ended():
                raise StartError("The private cluster has ended.")
            problem = await self._probe()
            if problem is None:
                self._heard_at_s = time.monotonic()
                self._next_probe_succeeded.set()
                self._next_probe_succeeded.clear()
            elif time.monotonic() - self._heard_at_s >= patience_s:
                raise StartError(f"{self._endpoint.url} has gone away: {problem}.")
            elif was_ready:
                self._say(f"The server is away ({problem}). Waiting up to {patience_s:g} s for it.")
            was_ready = problem is None

    async def close(self) -> None:
        for client in self._idle_clients:
            await client.aclose()

    async def _post(self, request: Request) -> tuple[Reply, int]:
        """Returns the reply, and how many seconds the server wants before another try."""
        headers = {"content-type": "application/json"}
        try:
            response = await self._request(
                "POST", request.url, content=request.body, headers=headers, timeout=None
            )
        except httpx.RequestError as error:
            cause = f"The server did not answer: {_describe(error)}."
            return Reply(HTTPStatus.SERVICE_UNAVAILABLE, None, cause=cause), 0
        if response.status_code in _NOT_ADMITTED:
            raise _refusal(response)
        return _read_reply(response), _retry_after_s(response)

    async def _probe(self) -> str | None:
        """Returns why the server is not ready. A server without this route answers 404."""
        try:
            response = await self._request("GET", "/ready", timeout=_PROBE_TIMEOUT_S)
        except httpx.RequestError as error:
            return _describe(error)
        return f"/ready answers {response.status_code}" if response.is_server_error else None

    async def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        if self._idle_clients:
            client = self._idle_clients.pop()
        else:
            client = httpx.AsyncClient(**self._endpoint.client_settings(), verify=self._tls)
        try:
            return await client.request(method, path, **options)
        finally:
            self._idle_clients.append(client)

    @property
    def _stays_full(self) -> bool:
        """Whether it has taken nothing for too long, and is not busy with this batch either."""
        assert self._full_since_s is not None
        is_overdue = time.monotonic() - self._full_since_s >= self._patience_s
        return is_overdue and self._throttle.in_flight == 1

    def _give_up(self, reply: Reply) -> Reply:
        self._lines_given_up += 1
        if self._lines_given_up > _MAX_LINES_GIVEN_UP:
            raise StartError(
                f"{self._endpoint.url} answers every request with 429. To wait longer than "
                f"{self._patience_s:g} s for it, raise --retry-timeout. "
                f"It says: {reply.error_message}"
            )
        return reply

    def _note_overload(self) -> None:
        if self._full_since_s is None:
            self._full_since_s = time.monotonic()
        if not self._has_been_overloaded:
            self._has_been_overloaded = True
            self._say("The server is full (429), so fewer requests are sent at once.")


def _read_reply(response: httpx.Response) -> Reply:
    body = _json_object(response)
    if body is not None:
        return Reply(response.status_code, body, response.headers.get("x-request-id"))
    text = response.text[:_MAX_QUOTED_CHARS]
    cause = f"The server answered {response.status_code}, and not with a JSON object: {text!r}"
    status = HTTPStatus.BAD_GATEWAY if response.is_success else response.status_code
    return Reply(status, None, cause=cause)


def _json_object(response: httpx.Response) -> dict[str, Any] | None:
    try:
        body = json.loads(response.content)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def _retry_after_s(response: httpx.Response) -> int:
    try:
        asked_s = int(response.headers.get("retry-after", ""))
    except ValueError:
        return _DEFAULT_RETRY_AFTER_S
    return min(max(asked_s, _DEFAULT_RETRY_AFTER_S), _MAX_RETRY_AFTER_S)


def _refusal(response: httpx.Response) -> StartError:
    match _json_object(response):
        case {"error": {"message": str(message)}}:
            cause = message
        case _:
            cause = repr(response.text[:_MAX_QUOTED_CHARS])
    is_about_key = response.status_code == HTTPStatus.UNAUTHORIZED
    advice = " Give it with --api-key, or in KVRELAY_API_KEY." if is_about_key else ""
    return StartError(f"{response.url} answered {response.status_code}: {cause}{advice}")


def _describe(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__
