"""One module adds an HTTP protocol, which then has all that the gateway does for OpenAI's.

The protocol here is unlike OpenAI's: it has named and numbered events, no [DONE], its own error
shape, and its own header for the key. Run as a program, this file registers it and runs `kvrelay`.
"""

import itertools
import json
import sys
from typing import ClassVar

import pytest
from fastapi import Request, Response
from pydantic import BaseModel

from kvrelay.cli.main import main
from kvrelay.proto.v1.inference_pb2 import GenerateRequest, TokenizeRequest
from kvrelay.services.gateway import apis
from kvrelay.services.gateway.bodies import RequestBody
from kvrelay.services.gateway.protocol import HttpProtocol, ResponseFormatter
from support.crowds import connect, head, read_answer
from support.instant_router import InstantGateway, spelling
from support.tools import ROOT

STORY = "/v1/story"
COUNT = "/v1/story/count"


class StoryRequest(RequestBody):
    opening: str
    length: int = 1
    model: str = ""
    stream: bool = False


class Trouble(BaseModel):
    trouble: int
    why: str


class StoryFormatter(ResponseFormatter):
    def __init__(self, request_id, stream):
        super().__init__(f"story_{request_id}", stream=stream)
        self._sequence_numbers = itertools.count()

    def events(self, output):
        opening = self._event("begin", id=self.reply_id) if output.model else b""
        return opening + self._event("words", text=output.text)

    def closing_events(self, usages):
        return self._event("end", tokens=usages[0].completion_tokens)

    def error_events(self, error):
        return self._event("trouble", why=error.message)

    def whole_reply(self, choices, encode):
        return encode({"id": self.reply_id, "story": choices[0].merged().text})

    def _event(self, name, **fields):
        data = json.dumps({"number": next(self._sequence_numbers), **fields})
        return f"event: {name}\ndata: {data}\n\n".encode()


class StoryProtocol(HttpProtocol):
    paths: ClassVar = {STORY: StoryRequest, COUNT: StoryRequest}
    error_model = Trouble
    key_header = "x-story-key"

    def add_routes(self, app, router):
        @app.post(STORY)
        async def story(http: Request) -> Response:
            def translate(body):
                sampling = {"max_tokens": body.length}
                request = GenerateRequest(model=body.model, text=body.opening, sampling=sampling)
                return request, StoryFormatter(router.request_id(http), body.stream)

            request, formatter = await router.read_body(http, StoryRequest, translate)
            return await router.generate(http, request, formatter)

        @app.post(COUNT)
        async def count(http: Request) -> Response:
            def translate(body):
                return TokenizeRequest(text=body.opening)

            request = await router.read_body(http, StoryRequest, translate)
            return router.tokenize(http, request, lambda reply: {"tokens": len(reply.token_ids)})

    def error_body(self, error):
        return {"trouble": error.status, "why": error.message}


if __name__ == "__main__":
    apis.PROTOCOLS.append(StoryProtocol())
    main()


KEY = {"x-story-key": "second"}
ONCE = {"opening": "Once"}


@pytest.fixture(scope="module")
def gateway():
    flags = ["--api-key", "first", "second", "--reply-buffer-mib=1", "--root-path=/llm"]
    command = [sys.executable, "-P", __file__]
    env = {"PYTHONPATH": str(ROOT / "tests")}  # This file imports `support`.
    with InstantGateway(*flags, command=command, env=env) as gateway:
        yield gateway
        assert "Traceback" not in gateway.process.output


def story_of(length):
    return "".join(spelling(position % 256) for position in range(length))


def events_of(response):
    """Returns each event's name and data. Any other framing, such as [DONE], fails to parse."""
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for event in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append((name.removeprefix("event: "), json.loads(data.removeprefix("data: "))))
    return events


def assert_trouble(response, status, words):
    body = response.json()
    assert response.status_code == body.pop("trouble") == status
    assert words in body.pop("why")
    assert not body
    assert response.headers["x-request-id"]


def test_a_stream_has_only_the_protocols_own_events(gateway):
    body = ONCE | {"length": 300, "stream": True}
    response = gateway.http.post(STORY, json=body, headers=KEY | {"x-request-id": "mine"})
    assert events_of(response) == [
        ("begin", {"number": 0, "id": "story_mine"}),
        ("words", {"number": 1, "text": story_of(256)}),
        ("words", {"number": 2, "text": story_of(44)}),
        ("end", {"number": 3, "tokens": 300}),
    ]


@pytest.mark.parametrize("length", [3, 20_000])
def test_a_whole_reply_is_in_the_protocols_shape(gateway, length):
    response = gateway.http.post(STORY, json=ONCE | {"length": length}, headers=KEY)
    reply_id = f"story_{response.headers['x-request-id']}"
    assert response.json() == {"id": reply_id, "story": story_of(length)}


def test_a_protocol_can_count_tokens(gateway):
    assert gateway.http.post(COUNT, json=ONCE, headers=KEY).json() == {"tokens": 4}


def test_the_key_comes_as_a_bearer_token_or_in_the_protocols_header(gateway):
    for headers in (KEY, {"authorization": "Bearer second"}):
        gateway.http.post(STORY, json=ONCE, headers=headers).raise_for_status()
        assert gateway.router.last_authorization == "Bearer second"
    for headers in ({}, {"x-story-key": ""}, {"x-story-key": "wrong"}):
        assert_trouble(gateway.http.post(STORY, json=ONCE, headers=headers), 401, "key")


def test_other_paths_keep_their_own_key_header_and_error_shape(gateway):
    for path in ("/v1/models", "/cluster", "/v1/storyteller"):
        response = gateway.http.get(path, headers=KEY)
        assert response.status_code == 401
        assert response.json()["error"]["code"] == "invalid_api_key"


def test_a_proxys_prefix_changes_neither_the_protocol_nor_what_needs_a_key(gateway):
    gateway.http.post(f"/llm{STORY}", json=ONCE, headers=KEY).raise_for_status()
    assert_trouble(gateway.http.post(f"/llm{STORY}", json=ONCE), 401, "key")
    for prefix in ("", "/llm"):
        assert gateway.http.get(f"{prefix}/health").status_code == 200
        assert gateway.http.get(f"{prefix}/").status_code == 200
        assert gateway.http.get(f"{prefix}/version").status_code == 401


def test_refusals_by_the_gateway_are_in_the_protocols_shape(gateway):
    def post(**options):
        return gateway.http.post(STORY, headers=KEY, **options)

    assert_trouble(post(content="{"), 400, "not valid JSON")
    assert_trouble(post(json=ONCE | {"length": "long"}), 400, "length")
    assert_trouble(post(json=ONCE | {"length": 200_000}), 400, "--reply-buffer-mib")
    assert_trouble(post(json=ONCE | {"unknown": [[]] * 270_000}), 413, "brackets")
    assert_trouble(post(content=b" " * (17 << 20)), 413, "16 MiB")
    assert_trouble(gateway.http.get(STORY, headers=KEY), 405, "Method")
    assert_trouble(gateway.http.get(f"{STORY}/missing", headers=KEY), 404, "Not Found")
    foreign = KEY | {"origin": "https://other.test"}
    assert_trouble(gateway.http.post(STORY, json=ONCE, headers=foreign), 403, "--allowed-origins")


def test_a_refusal_before_the_headers_have_ended_is_in_the_protocols_shape(gateway):
    unfinished = head(f"{STORY}?beta=true", 0).removesuffix(b"\r\n") + b"a: b\r\n" * 300
    with connect(gateway.url, unfinished) as client:
        answer = read_answer(client)
    assert answer.status == json.loads(answer.body)["trouble"] == 431


@pytest.mark.parametrize("stream", [False, True])
def test_the_routers_refusal_is_a_status_in_the_protocols_shape(gateway, stream):
    body = ONCE | {"model": "overloaded", "stream": stream}
    response = gateway.http.post(STORY, json=body, headers=KEY)
    assert_trouble(response, 429, "queue is full")
    assert response.headers["retry-after"] == "1"


def test_a_late_failure_is_an_event_in_a_stream_and_otherwise_a_status(gateway):
    body = ONCE | {"model": "failing", "length": 300}
    assert_trouble(gateway.http.post(STORY, json=body, headers=KEY), 503, "worker was lost")
    events = events_of(gateway.http.post(STORY, json=body | {"stream": True}, headers=KEY))
    assert [name for name, _ in events] == ["begin", "words", "trouble"]
    assert events[-1][1] == {"number": 2, "why": "The worker was lost."}


def test_the_openapi_document_has_the_protocols_body_errors_and_key(gateway):
    document = gateway.http.get("/openapi.json", headers={"authorization": "Bearer first"}).json()
    operation = document["paths"][STORY]["post"]

    def fields_of(part):
        name = part["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return set(document["components"]["schemas"][name]["properties"])

    assert fields_of(operation["requestBody"]) == {"opening", "length", "model", "stream"}
    assert fields_of(operation["responses"]["4XX"]) == {"trouble", "why"}
    assert {"x-story-key": []} in operation["security"]
    assert document["components"]["securitySchemes"]["x-story-key"]["name"] == "x-story-key"
