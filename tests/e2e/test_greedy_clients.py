"""Clients that take all they can cost a gateway bounded memory, and keep nobody else out."""

import json
import select
import socket
import ssl
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import httpx
import pytest
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pydantic_core import from_json

from kvrelay.services.router.frontend import limits
from kvrelay.services.runtime import open_files
from support.crowds import (
    address_of,
    all_at_once,
    connect,
    get,
    head,
    peak_mib,
    post,
    read_answer,
)
from support.forks import forked
from support.front import eventually
from support.instant_router import InstantGateway, spelling
from support.launcher import forked_into
from support.processes import KVRELAY, Process

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
MANY_LOGPROBS = HELLO | {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 390}
CHART_VALUES = Path(__file__).parents[2] / "deploy/helm/kvrelay/values.yaml"


def memory_that_the_chart_requests_mib():
    resources = yaml.safe_load(CHART_VALUES.read_text())["gateway"]["resources"]
    return int(resources["requests"]["memory"].removesuffix("Mi"))


@pytest.fixture(scope="module")
def shared_gateway():
    open_files.raise_limit()  # for this process's own sockets
    with InstantGateway() as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    yield shared_gateway
    assert peak_mib(shared_gateway.pid) < memory_that_the_chart_requests_mib()
    assert "Traceback" not in shared_gateway.process.output


@pytest.fixture(scope="module", autouse=True)
def stalled_clients():
    """These connect before the first test, so their deadlines pass while the other tests run."""
    with InstantGateway(launch=forked) as gateway, ExitStack() as stack:
        beginnings = [b"", b"POST /v1/completions HTTP/1.1\r\nhost", head(COMPLETIONS, 99) + b"{"]
        yield [stack.enter_context(connect(gateway.url, sent)) for sent in beginnings]


def assert_serves(url):
    """Checks that new connections are served."""
    requests = [get("/health"), post(COMPLETIONS, {"prompt": "a"})]
    assert [answer.status for answer in all_at_once(url, requests)] == [200, 200]


def assert_served_or_told_to_wait(answers):
    statuses = Counter(answer.status for answer in answers)
    assert statuses[200] and statuses.keys() <= {200, 429}, statuses
    assert all(answer.headers["retry-after"] for answer in answers if answer.status == 429)


def has_answer(client):
    poll = select.poll()
    poll.register(client, select.POLLIN)
    return bool(poll.poll(0))


def peek_status(client):
    """Waits for a response, and returns its status without reading any of it."""
    return int(client.recv(len("HTTP/1.1 200"), socket.MSG_PEEK).split()[1])


def test_unfinished_bodies_are_capped_and_evicted(gateway):
    size = 16 << 20
    count = 24  # Together they are half as large again as the gateway's memory.
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        unfinished = [head(COMPLETIONS, size) + b" " * (size - 1)] * count
        clients = list(pool.map(lambda sent: connect(gateway.url, sent), unfinished))
        for client in clients:
            stack.enter_context(client)
        eventually(lambda: sum(map(has_answer, clients)) >= count - 3)
        assert_serves(gateway.url)
        gateway.http.post(COMPLETIONS, json={"prompt": "a" * 3_000_000}).raise_for_status()
        refused = read_answer(next(filter(has_answer, clients)))
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")


def test_a_burst_of_long_prompts_takes_turns(gateway):
    answers = all_at_once(gateway.url, [post(COMPLETIONS, {"prompt": "a" * 200_000})] * 600)
    assert Counter(answer.status for answer in answers) == {200: 600}


def test_a_request_that_waits_for_the_router_holds_little_memory(gateway):
    gateway.router.answering.clear()
    request = post(COMPLETIONS, {"model": "slow", "prompt": "a" * 10_000_000})
    with ExitStack() as stack:
        clients = []
        for calls in range(gateway.router.calls + 1, gateway.router.calls + 31):
            clients.append(stack.enter_context(connect(gateway.url, request)))
            eventually(lambda calls=calls: gateway.router.calls == calls)
        gateway.router.answering.set()
        assert {read_answer(client).status for client in clients} == {200}


def test_hundreds_of_long_prompts_are_all_kept_and_resumed(gateway):
    sources = sorted((CHART_VALUES.parents[3] / "kvrelay/services").rglob("*.py"))
    prompt = "".join(source.read_text() for source in sources)[:400_000]
    assert len(prompt) == 400_000
    count = 240  # Together they are half as large again as the memory for their copies.
    request = post(COMPLETIONS, {"model": "slow", "prompt": prompt})
    gateway.router.answering.clear()
    calls = gateway.router.calls
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(all_at_once, gateway.url, [request] * count)
        eventually(lambda: gateway.router.calls == calls + count)
        gateway.replace_router()
        assert Counter(answer.status for answer in answers.result()) == {200: count}
    assert gateway.router.calls == count


def test_bodies_that_would_swell_when_parsed_are_refused(gateway):
    for fields, what in [
        ({"stop": ["ab"] * 600_000}, "strings"),
        ({"x": [[]] * 270_000}, "brackets"),
    ]:
        response = gateway.http.post(COMPLETIONS, json={"prompt": "a"} | fields)
        assert response.status_code == 413 and what in response.text
    gateway.http.post(COMPLETIONS, json={"prompt": '"' * 3_000_000}).raise_for_status()
    endless = (b" " * (1 << 20) for _ in range(17))  # with no Content-Length
    assert gateway.http.post(COMPLETIONS, content=endless).status_code == 413


def test_headers_and_pipelines_are_bounded(gateway):
    start = b"GET /health HTTP/1.1\r\n"
    for sent, status in [
        (start + b"cookie: " + b"a" * 60_000 + b"\r\n\r\n", 200),
        (start + b"cookie: " + b"a" * (65_537 - len(start) - 8), 431),
        (start + b"a:b\r\n" * 300 + b"\r\n", 431),
    ]:
        with connect(gateway.url, sent) as client:
            assert read_answer(client).status == status
    with connect(gateway.url, get("/health") * 3) as client:
        received = b""
        while received.count(b"alive") < 3:
            received += client.recv(4096) or pytest.fail("closed")
    with connect(gateway.url, get("/health") * 90) as client, suppress(ConnectionError):
        assert client.recv(4096) == b""


def test_large_replies_are_right_and_several_at_once_are_bounded(gateway):
    with ExitStack() as stack:
        calls = gateway.router.calls
        request = post(CHAT, MANY_LOGPROBS)
        clients = [stack.enter_context(connect(gateway.url, request)) for _ in range(4)]
        eventually(lambda: gateway.router.calls >= calls + 4)
        assert_serves(gateway.url)
        served = [client for client in clients if peek_status(client) == 200]
        refused = [client for client in clients if client not in served]
        # Each reply takes seconds to read. The others stay in the gateway's memory meanwhile.
        answers = [read_answer(client) for client in served[-1:] + refused]
    assert_served_or_told_to_wait(answers)
    # This parser shares equal strings, and so is much quicker than json's on a million logprobs.
    reply = from_json(next(answer.body for answer in answers if answer.status == 200))
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("instant", 128 * 390)
    assert [choice["index"] for choice in reply["choices"]] == list(range(128))
    tokens = [spelling(position % 256) for position in range(390)]
    for choice in reply["choices"]:
        entries = choice["logprobs"]["content"]
        assert choice["message"]["content"] == "".join(tokens)
        assert [entry["token"] for entry in entries] == tokens
    last = {"token": spelling(152), "logprob": -5.0, "bytes": list(spelling(152).encode())}
    assert entries[-1]["top_logprobs"][19] == last


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompts_logprobs_are_right(gateway, stream):
    prompt = [position % 100 for position in range(5000)]
    body = {"prompt": prompt, "echo": True, "logprobs": 5, "prompt_logprobs": 5, "stream": stream}
    text = gateway.http.post(COMPLETIONS, json=body | {"max_tokens": 2}).text
    if stream:
        assert text.isascii() and text.endswith("\n\ndata: [DONE]\n\n")
        text = text.removeprefix("data: ").partition("\n\n")[0]
    (choice,) = json.loads(text)["choices"]
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == [spelling(token) for token in [*prompt, 0, 1]]
    assert logprobs["token_logprobs"] == [None] + [-0.25] * 5001
    assert [len(top or ()) for top in logprobs["top_logprobs"]] == [0] + [5] * 5001
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    first, *later = choice["prompt_logprobs"]
    assert first is None
    assert [int(next(iter(by_token_id))) for by_token_id in later] == prompt[1:]


def test_large_tokenizations_are_right_and_bounded(gateway):
    text = "aé😀" * (limits.TOKENIZE_SPELLINGS // 3)
    request = post("/tokenize", {"prompt": text, "return_token_strs": True})
    answers = all_at_once(gateway.url, [request] * 8)
    assert_served_or_told_to_wait(answers)
    reply = json.loads(next(answer.body for answer in answers if answer.status == 200))
    assert (reply["count"], reply["max_model_len"]) == (len(text), 4096)
    assert reply["token_strs"] == list(text)
    assert reply["tokens"] == [ord(character) for character in text]
    response = gateway.http.post("/detokenize", json={"tokens": reply["tokens"][:300_000]})
    assert response.json() == {"prompt": text[:300_000]}


def test_a_reply_that_can_never_fit_is_refused_and_an_unread_one_is_evicted():
    nearly_all = post(CHAT, MANY_LOGPROBS | {"n": 20})

    def is_served_after_a_pause():
        time.sleep(1)  # Each try makes the router write most of a reply.
        return all_at_once(gateway.url, [nearly_all])[0].status == 200

    with InstantGateway("--reply-buffer-mib=5", launch=forked) as gateway:
        response = gateway.http.post(CHAT, json=MANY_LOGPROBS)
        assert response.status_code == 400 and "--reply-buffer-mib" in response.text
        with connect(gateway.url, nearly_all) as unread:
            eventually(lambda: has_answer(unread))
            assert_serves(gateway.url)
            eventually(is_served_after_a_pause)
            with pytest.raises(ConnectionError):
                read_answer(unread)
        assert "went unread" in gateway.process.output


def test_what_a_response_repeats_is_counted_while_it_waits_and_while_it_streams():
    body = {"input": "Hi", "max_output_tokens": 1, "instructions": "a" * 300_000}
    waiting = post(RESPONSES, body | {"model": "slow"})
    with InstantGateway("--reply-buffer-mib=1", launch=forked) as gateway, ExitStack() as stack:
        gateway.router.answering.clear()
        clients = [stack.enter_context(connect(gateway.url, waiting)) for _ in range(5)]
        eventually(lambda: sum(map(has_answer, clients)) == 2)
        assert_serves(gateway.url)
        gateway.router.answering.set()
        assert Counter(read_answer(client).status for client in clients) == {200: 3, 429: 2}

        endless = {"input": "Hi", "max_output_tokens": 400_000, "stream": True}
        *_, error, failed, _ = gateway.http.post(RESPONSES, json=endless).text.split("\n\n")
        assert "--reply-buffer-mib" in error
        assert failed.startswith("event: response.failed")


def test_with_few_files_idle_sockets_are_closed_and_excess_requests_are_told_to_wait():
    with InstantGateway(launch=forked_into(file_limits=(200, 200))) as gateway:
        for beginning in (b"", b"GET /hea", head(COMPLETIONS, 99), get("/health")):
            with ExitStack() as stack:
                for _ in range(250):
                    stack.enter_context(connect(gateway.url, beginning))
                assert_serves(gateway.url)
        gateway.process.expect(r"Out of open files \(the limit is 200\)")

        gateway.router.answering.clear()
        with ExitStack() as stack:
            request = post(COMPLETIONS, {"model": "slow", "prompt": "a"})
            clients = [stack.enter_context(connect(gateway.url, request)) for _ in range(300)]
            assert gateway.http.get("/health").status_code == 200
            gateway.router.answering.set()
            answers = list(map(read_answer, clients))
        assert_served_or_told_to_wait(answers)
        assert 100 < sum(answer.status == 200 for answer in answers) < 200
        assert "Traceback" not in gateway.process.output


def test_with_few_files_unfinished_tls_handshakes_are_closed(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    few_files = forked_into(file_limits=(200, 200))
    with (
        InstantGateway("--ssl-certfile", tmp_path / "pem", launch=few_files) as gateway,
        ExitStack() as stack,
    ):
        for _ in range(250):
            stack.enter_context(connect(gateway.url))
        url = gateway.url.replace("http", "https") + COMPLETIONS
        body = {"prompt": "a" * 1_000_000, "max_tokens": 50_000}
        reply = httpx.post(url, json=body, verify=context, timeout=15).json()
        assert reply["usage"]["completion_tokens"] == 50_000
        assert "Traceback" not in gateway.process.output


def test_a_router_that_is_out_of_files_says_so_and_closes_idle_sockets():
    command = [*KVRELAY, "router", "--grpc-port=0", "--worker=127.0.0.1:1"]
    few_files = forked_into(file_limits=(100, 100))
    with Process(command, launch=few_files) as router, ExitStack() as stack:
        for _ in range(120):
            stack.enter_context(socket.create_connection(address_of(f"//{router.address}")))
        router.expect(r"Out of open files \(the limit is 100\)")
        with grpc.insecure_channel(router.address) as channel:
            request = health_pb2.HealthCheckRequest(service="alive")
            check = health_pb2_grpc.HealthStub(channel).Check
            answer = check(request, timeout=60, wait_for_ready=True)
        assert answer.status == answer.SERVING


def test_headers_and_bodies_have_deadlines(stalled_clients):
    for client in stalled_clients:
        assert read_answer(client).status == 408
        assert client.recv(1) == b""
