"""The response store when Redis or a gateway fails, and its stored format."""

import asyncio
import base64
import gzip
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from kvrelay.config.commands import ServeConfig
from kvrelay.errors import StartError
from kvrelay.launch import checks
from kvrelay.services.gateway.apis.responses.background import MAX_RUNNING
from support.forks import forked
from support.front import eventually
from support.instant_router import InstantGateway
from support.processes import KVRELAY, Process, RedisServer, Served

STORED_V1 = Path(__file__).parent / "data/stored_response_v1.json"
BODY = {"model": "m", "input": "Hi", "max_output_tokens": 3}


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def start_gateway(redis):
    with ExitStack() as stack:

        def start(*flags):
            store = ["--redis-url", redis.url, "--response-store-ttl", 600]
            return stack.enter_context(InstantGateway(*store, *flags, launch=forked))

        yield start


def post(gateway, **fields):
    return gateway.http.post("/v1/responses", json=BODY | fields)


def get(gateway, response_id):
    return gateway.http.get(f"/v1/responses/{response_id}")


def start_held(gateway):
    """Starts a background response that stays queued until the router is set answering."""
    gateway.router.answering.clear()
    return post(gateway, model="slow", background=True).json()["id"]


def ended(gateway, response_id):
    def poll():
        response = get(gateway, response_id).json()
        return response.get("status") not in (None, "queued", "in_progress") and response

    return eventually(poll)


def events_of(lines):
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


def message_of(reply):
    return reply.json()["error"]["message"]


def load_record(redis):
    saved = json.loads(STORED_V1.read_text())
    fields = {name: base64.b64decode(value) for name, value in saved["fields_in_base64"].items()}
    redis.client.hset(saved["key"], mapping=fields)
    return saved


def test_a_record_of_the_first_format_opens_whole(redis, start_gateway):
    saved = load_record(redis)
    gateway = start_gateway()
    response_id = saved["response"]["id"]
    assert get(gateway, response_id).json() == saved["response"]
    following = post(gateway, previous_response_id=response_id, input=[]).json()
    listed = gateway.http.get(f"/v1/responses/{following['id']}/input_items?order=asc").json()
    for item in listed["data"]:
        del item["id"]
    assert listed["data"] == saved["input_and_output"]


def test_what_is_stored_today_is_still_the_first_format(redis, start_gateway):
    """If this fails, raise FORMAT_VERSION, and save a record of the new format beside the old."""
    saved = json.loads(STORED_V1.read_text())
    expected = {name: base64.b64decode(value) for name, value in saved["fields_in_base64"].items()}
    post(start_gateway(), **saved["request"]).raise_for_status()
    (key,) = redis.client.keys("kvrelay:response:*")
    written = {name.decode(): value for name, value in redis.client.hgetall(key).items()}
    assert written.keys() == expected.keys()
    assert (written["version"], written["state"]) == (expected["version"], expected["state"])
    for name in ("input", "output"):
        items = json.loads(gzip.decompress(written[name]))
        assert items == json.loads(gzip.decompress(expected[name]))


def test_a_record_of_a_newer_format_is_refused_by_its_version(redis, start_gateway):
    saved = load_record(redis)
    redis.client.hset(saved["key"], mapping={"version": 2, "state": "archived"})
    gateway = start_gateway()
    response_id = saved["response"]["id"]
    for reply in (get(gateway, response_id), post(gateway, previous_response_id=response_id)):
        assert reply.status_code == 409
        assert "format 2" in message_of(reply)


def test_a_response_is_gone_after_its_ttl(start_gateway):
    gateway = start_gateway("--response-store-ttl", 1)
    response = post(gateway, store=True).json()
    eventually(lambda: get(gateway, response["id"]).status_code == 404)


def test_reading_a_lost_response_does_not_lengthen_its_life(redis, start_gateway):
    saved = load_record(redis)
    redis.client.hset(saved["key"], mapping={"state": "running", "lease": 0})
    redis.client.expire(saved["key"], 300)
    assert get(start_gateway(), saved["response"]["id"]).json()["status"] == "failed"
    assert 0 < redis.client.ttl(saved["key"]) <= 300


def test_a_response_that_a_slow_redis_stored_too_late_is_removed(redis, start_gateway):
    gateway = start_gateway()
    earlier = post(gateway).json()["id"]
    redis.signal(signal.SIGSTOP)
    try:
        unstored = post(gateway).json()
    finally:
        redis.signal(signal.SIGCONT)
    assert unstored["store"] is False
    eventually(lambda: get(gateway, earlier).is_success)
    assert get(gateway, unstored["id"]).status_code == 404
    assert len(redis.client.keys("kvrelay:response:*")) == 1


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_only_requests_that_need_the_store_fail_while_redis_is_out(redis, start_gateway, outage):
    gateway = start_gateway()
    earlier = post(gateway).json()["id"]
    redis.stop() if outage == "stopped" else redis.signal(signal.SIGSTOP)
    try:
        for reply in [
            post(gateway, store=True),
            post(gateway, store=True, stream=True),
            post(gateway, background=True),
            post(gateway, previous_response_id=earlier),
            get(gateway, earlier),
        ]:
            assert reply.status_code == 503
            assert "Redis does not answer" in message_of(reply)
        assert gateway.router.calls == 1
        assert post(gateway, store=False).status_code == 200
        assert post(gateway).json()["store"] is False
        assert gateway.process.output.count("Redis does not answer") == 1
    finally:
        redis.start() if outage == "stopped" else redis.signal(signal.SIGCONT)
    eventually(lambda: post(gateway).json()["store"])


def test_the_first_request_after_a_restart_of_redis_is_stored(redis, start_gateway):
    gateway = start_gateway()
    earlier = post(gateway).json()["id"]
    redis.stop()
    redis.start()
    assert post(gateway, store=True).status_code == 200
    assert get(gateway, earlier).status_code == 404


@pytest.mark.parametrize("must_store", [False, True])
def test_a_stream_says_if_its_end_could_not_be_stored(redis, start_gateway, must_store):
    gateway = start_gateway()
    gateway.router.answering.clear()
    body = BODY | {"model": "slow", "stream": True, "store": True if must_store else None}
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(post, gateway, **body)
        eventually(lambda: gateway.router.calls)
        redis.stop()
        gateway.router.answering.set()
        events = events_of(streaming.result().iter_lines())
    redis.start()
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == ("response.failed" if must_store else "response.incomplete")
    assert events[-1]["response"]["store"] is False


@pytest.mark.parametrize("limit", ["--response-store-mib", "maxmemory"])
def test_a_full_store_refuses_responses_and_leaves_room_for_others(redis, start_gateway, limit):
    if limit == "maxmemory":
        redis.client.config_set("maxmemory", "8mb", "maxmemory-policy", "allkeys-lru")
        gateway = start_gateway()
    else:
        gateway = start_gateway(limit, 6)
    text = base64.b64encode(random.Random(0).randbytes(200_000)).decode()
    replies = [post(gateway, input=text, store=True) for _ in range(40)]
    assert replies[-1].status_code == 503
    assert limit in message_of(replies[-1])
    assert redis.client.info("memory")["used_memory"] < 7 << 20
    assert redis.client.info("stats")["evicted_keys"] == 0

    stored_ids = [reply.json()["id"] for reply in replies if reply.is_success]
    assert get(gateway, stored_ids[0]).status_code == 200
    for response_id in stored_ids:
        gateway.http.delete(f"/v1/responses/{response_id}").raise_for_status()
    assert post(gateway, input=text, store=True).status_code == 200


def test_a_background_response_fails_if_its_gateway_dies_and_only_then(start_gateway):
    dying = start_gateway()
    living = start_gateway()
    older_id = start_held(living)
    lost_id = start_held(dying)
    dying.process.popen.kill()
    lost = ended(living, lost_id)
    assert lost["status"] == "failed"
    assert "gateway" in lost["error"]["message"]
    assert get(living, older_id).json()["status"] == "queued"


def test_a_draining_gateway_finishes_its_background_responses(start_gateway):
    draining = start_gateway()
    other = start_gateway()
    response_id = start_held(draining)
    draining.process.popen.terminate()

    def refuses_connections():
        try:
            draining.http.get("/health")
        except httpx.TransportError:
            return True

    eventually(refuses_connections)
    start_held(other)  # This takes a second, in which a gateway with nothing to wait for would end.
    draining.router.answering.set()
    assert draining.process.popen.wait(60) == 0
    assert get(other, response_id).json()["usage"]["output_tokens"] == 3


def test_a_background_response_outlasts_a_short_outage(redis, start_gateway):
    gateway = start_gateway()
    response_id = start_held(gateway)
    redis.signal(signal.SIGSTOP)
    try:
        gateway.process.expect("Redis does not answer")
        gateway.router.answering.set()
    finally:
        redis.signal(signal.SIGCONT)
    assert ended(gateway, response_id)["usage"]["output_tokens"] == 3


def test_a_background_response_records_a_failure_of_its_generation(start_gateway):
    gateway = start_gateway()
    queued = post(gateway, model="failing", max_output_tokens=1000, background=True).json()
    failed = ended(gateway, queued["id"])
    assert failed["error"] == {"code": "server_error", "message": "The worker was lost."}


def test_background_responses_are_bounded_in_number_and_in_memory(start_gateway):
    gateway = start_gateway("--reply-buffer-mib", 1)
    assert post(gateway, background=True, instructions="x" * (2 << 20)).status_code == 429
    gateway.router.answering.clear()

    async def start_too_many():
        body = BODY | {"model": "slow", "background": True}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=gateway.url, timeout=120, limits=limits) as client:
            posts = [client.post("/v1/responses", json=body) for _ in range(MAX_RUNNING + 2)]
            return await asyncio.gather(*posts)

    statuses = sorted(reply.status_code for reply in asyncio.run(start_too_many()))
    assert statuses == [200] * MAX_RUNNING + [429] * 2
    gateway.router.answering.set()
    eventually(lambda: post(gateway, background=True).is_success)


def test_a_gateway_does_not_start_without_a_redis_that_it_can_use(redis):
    redis.client.execute_command("ACL", "SETUSER", "default", "-info")
    for flags, advice in [([], "give --redis-url"), (["--redis-url", redis.url], "+info")]:
        command = ["gateway", "--port=0", "--response-store-ttl=9", *flags]
        with Process([*KVRELAY, *command], launch=forked) as process:
            assert process.popen.wait(60) != 0
            assert advice in process.output


def test_serve_tries_the_stores_commands_before_it_loads_a_model(redis):
    redis.client.execute_command("ACL", "SETUSER", "default", "-time")
    checks.check_redis(ServeConfig(model="m", redis_url=redis.url))
    with pytest.raises(StartError, match=r"\+time"):
        checks.check_redis(ServeConfig(model="m", redis_url=redis.url, response_store_ttl=9))


def test_serve_does_not_start_without_a_redis_server(monkeypatch):
    monkeypatch.setattr(checks, "find_redis_server", lambda: None)
    with pytest.raises(StartError, match="--response-store-ttl"):
        checks.check_redis(ServeConfig(model="m", response_store_ttl=9))


def test_the_gateways_of_serve_share_its_private_redis(agent_folder):
    flags = ["--response-store-ttl=600", "--api-server-count=2", "--prefill-workers=0"]
    with Served(agent_folder, *flags, "--kv-cache-tokens=4096", launch=forked) as served:
        response = served.http.post("/v1/responses", json={"input": "Hi"}).json()
        for _ in range(16):  # The kernel gives each new connection to either gateway.
            again = served.http.get(
                f"/v1/responses/{response['id']}", headers={"connection": "close"}
            )
            assert again.json() == response
