"""Replies go on through another router when theirs is killed, freezes or stops."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from kvrelay.client import Client
from kvrelay.proto.v1.inference_pb2 import FINISH_REASON_ABORT
from support.faults import signalled
from support.forks import forked
from support.front import Reply, eventually
from support.holding import Hold
from support.metrics import Scrape
from support.processes import Services

COMPLETIONS = "/v1/completions"
TOKENS = 24
HELD_AT = 8  # A reply that the worker holds at this token can end only by being resumed.
SAMPLING = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 1, "seed": 5}
BODY = {"prompt": "Go on", **SAMPLING}  # The prompt is shorter than a page, so it is never cached.
BODIES = [
    BODY | {"stream": True, "stream_options": {"include_usage": True}},
    BODY | {"stream": True, "n": 2, "logprobs": 2, "echo": True},
    BODY | {"n": 2, "logprobs": 1, "frequency_penalty": 0.5},
    BODY | {"prompt": "a " * 20_000, "truncate_prompt_tokens": 8},
]
FAULTS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    """One worker, and a router that is never disturbed, with its gateway as `front`."""
    with Services(launch=forked) as services:
        flags = ["--colocated", "--kv-cache-tokens=8192", "--hang-timeout=600"]
        services.hold = Hold(tmp_path_factory.mktemp("hold"))
        command = ["decode", tiny("llama"), *flags]
        (services.worker,) = services.start_workers(command, program=services.hold.program)
        services.front = services.start_front(*router_flags(services), redis=False)
        yield services


def router_flags(cluster):
    """A stopped worker is only slow here."""
    return [f"--worker={cluster.worker.address}", "--crash-timeout=600", "--hang-timeout=600"]


def start_router(cluster, *flags, port=0):
    flags = [f"--grpc-port={port}", "--shutdown-timeout=0.2", *router_flags(cluster), *flags]
    router = cluster.start("router", *flags, redis=False)
    assert router.address
    return router


def restart(cluster, router, *flags):
    router.popen.wait(20)
    return start_router(cluster, *flags, port=router.address.rpartition(":")[2])


def start_gateway(cluster, addresses, *flags):
    routers = [f"--router={address}" for address in addresses]
    gateway = cluster.start("gateway", "--port=0", *routers, *flags, redis=False)
    gateway.http = cluster.enter_context(
        httpx.Client(base_url=f"http://{gateway.address}", timeout=120)
    )
    eventually(lambda: gateway.http.get("/ready").is_success)
    return gateway


def worker_stopped(cluster):
    """No reply can end within this block, however quick the machine is."""
    return signalled({"pid": cluster.worker.popen.pid}, signal.SIGSTOP)


def open_requests(router):
    with grpc.insecure_channel(router.address) as channel:
        scrape = channel.unary_unary("/kvrelay.internal.v1.Metrics/Scrape")
        return float(re.search(rb"kvrelay_requests_open{.*} (\S+)", scrape(b""))[1])


def content(response):
    """Returns what a client reads from a response. How a stream is cut into chunks may vary."""
    assert response.status_code == 200, response.text
    if not response.text.startswith("data: "):
        return {name: response.json()[name] for name in ("choices", "usage", "model")}
    *events, done = response.text.strip().split("\n\n")
    assert done == "data: [DONE]"
    read = {}
    for chunk in (json.loads(event.removeprefix("data: ")) for event in events):
        assert "error" not in chunk, chunk
        read["usage"] = chunk.get("usage")
        for choice in chunk["choices"]:
            so_far = read.setdefault(choice["index"], {"text": "", "logprobs": []})
            so_far["text"] += choice["text"]
            so_far["logprobs"] += (choice["logprobs"] or {}).get("token_logprobs", [])
            so_far["finish"] = choice["finish_reason"]
    return read


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return [content(cluster.front.http.post(COMPLETIONS, json=body)) for body in BODIES]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_replies_outlive_their_router(cluster, undisturbed, fault):
    """The gateway and the client share one test, so that a frozen router is awaited only once."""
    doomed = start_router(cluster)
    heir = start_router(cluster)
    heir.popen.kill()  # The gateway can then choose only the doomed router.
    addresses = [doomed.address, heir.address]
    gateway = start_gateway(cluster, addresses)
    heir = restart(cluster, heir)
    expected = cluster.front.generate("Go", logprobs=2, **SAMPLING)

    with Client(addresses) as client, ThreadPoolExecutor(len(BODIES)) as pool:
        with cluster.hold.at(HELD_AT) as held_count:
            posts = [pool.submit(gateway.http.post, COMPLETIONS, json=body) for body in BODIES]
            stream = client.generate("Go", logprobs=2, timeout_s=120, **SAMPLING)
            first = next(stream)
            choice_count = sum(body.get("n", 1) for body in BODIES) + 1
            eventually(lambda: held_count() == choice_count)
        doomed.popen.send_signal(fault)
        assert Reply.of([first, *stream]) == expected
        assert [content(post.result()) for post in posts] == undisturbed
    doomed.popen.kill()

    assert gateway.output.count(f"Lost the router at {doomed.address}") == 1
    assert Scrape.of(gateway).total("resumes_total") == len(BODIES) + 1
    assert "Traceback" not in gateway.output + heir.output
    cluster.front.settle()


def test_requests_without_a_token_and_new_ones_wait_for_their_router_to_restart(
    cluster, undisturbed
):
    router = start_router(cluster)
    gateway = start_gateway(cluster, [router.address])
    with ThreadPoolExecutor(len(BODIES)) as pool:
        with worker_stopped(cluster):
            posts = [pool.submit(gateway.http.post, COMPLETIONS, json=body) for body in BODIES[:-1]]
            eventually(lambda: open_requests(router) == len(posts))
            router.popen.kill()
            gateway.expect("Lost the router")
            posts.append(pool.submit(gateway.http.post, COMPLETIONS, json=BODIES[-1]))
        assert gateway.http.get("/ready").status_code == 503
        restart(cluster, router)
        assert [content(post.result()) for post in posts] == undisturbed
    cluster.front.settle()


def test_routers_that_are_told_to_stop_do_not_count_against_a_request(cluster, undisturbed):
    routers = [start_router(cluster) for _ in range(3)]
    gateway = start_gateway(cluster, [router.address for router in routers], "--max-resumes=1")
    with ThreadPoolExecutor(1) as pool:
        with worker_stopped(cluster):
            post = pool.submit(gateway.http.post, COMPLETIONS, json=BODIES[0])
            while len(routers) > 1:
                (busy,) = eventually(lambda: list(filter(open_requests, routers)))
                routers.remove(busy)
                busy.popen.terminate()
            eventually(lambda: open_requests(routers[0]))
        assert content(post.result()) == undisturbed[0]


def test_more_requests_than_the_next_routers_queue_holds_all_resume(cluster):
    router = start_router(cluster)
    gateway = start_gateway(cluster, [router.address])
    body = BODY | {"max_tokens": 2}
    expected = content(cluster.front.http.post(COMPLETIONS, json=body))
    count = 8
    with ThreadPoolExecutor(count) as pool:
        with worker_stopped(cluster):
            posts = [pool.submit(gateway.http.post, COMPLETIONS, json=body) for _ in range(count)]
            eventually(lambda: open_requests(router) == count)
            router.popen.kill()
        router = restart(cluster, router, "--max-queued-requests=1")
        assert [content(post.result()) for post in posts] == [expected] * count


def test_a_gateway_finds_a_later_router_while_redis_is_down(cluster, undisturbed):
    def start_registered_router():
        router = cluster.start("router", "--grpc-port=0", *router_flags(cluster))
        assert router.address
        return router

    def directory_reads():
        return cluster.redis.client.info("commandstats")["cmdstat_smembers"]["calls"]

    first = start_registered_router()
    gateway = cluster.start("gateway", "--port=0")
    with httpx.Client(base_url=f"http://{gateway.address}", timeout=120) as http:
        eventually(lambda: http.get("/ready").is_success)
        start_registered_router()
        reads = directory_reads()
        eventually(lambda: directory_reads() > reads + 1)
        with signalled({"pid": cluster.redis.client.info()["process_id"]}, signal.SIGSTOP):
            first.popen.kill()
            assert content(http.post(COMPLETIONS, json=BODIES[0])) == undisturbed[0]


@pytest.mark.parametrize("limit", ["--max-resumes", "--resume-timeout"])
def test_a_request_past_a_limit_fails_with_its_name(cluster, limit):
    router = start_router(cluster)
    gateway = start_gateway(cluster, [router.address], f"{limit}=0")
    with ThreadPoolExecutor(1) as pool, worker_stopped(cluster):
        post = pool.submit(gateway.http.post, COMPLETIONS, json=BODY)
        eventually(lambda: open_requests(router) == 1)
        router.popen.kill()
        assert post.result().status_code == 503
        assert limit in post.result().json()["error"]["message"]


@pytest.mark.parametrize("ending", ["abort", "timeout_s", "resume_timeout_s"])
def test_a_client_stops_waiting_for_a_router(cluster, ending):
    router = start_router(cluster)
    patience_s = 0.1 if ending == "resume_timeout_s" else 600
    timeout_s = 3 if ending == "timeout_s" else 600
    with Client([router.address], resume_timeout_s=patience_s) as client, cluster.hold.at(HELD_AT):
        stream = client.generate("Go", timeout_s=timeout_s, **SAMPLING)
        first = next(stream)
        router.popen.kill()
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(list, stream)
            if ending == "abort":
                assert client.abort(first.request_id)
                assert Reply.of([first, *rest.result()]).finish == FINISH_REASON_ABORT
            elif ending == "timeout_s":
                assert rest.exception().code() == grpc.StatusCode.DEADLINE_EXCEEDED
            else:
                assert rest.exception().code() == grpc.StatusCode.UNAVAILABLE
                assert "resume_timeout_s" in rest.exception().details()


def test_a_client_skips_an_address_that_does_not_answer(cluster):
    gone = start_router(cluster)
    gone.popen.kill()
    gone.popen.wait()
    addresses = [gone.address, cluster.front.grpc_address]
    with Client(addresses) as client:
        assert len(Reply.of(client.generate("Go", max_tokens=2, ignore_eos=True)).ids) == 2
    with Client(addresses) as client:
        assert client.model_info() == cluster.front.client.model_info()
        assert not client.abort("unknown")
    with Client([gone.address]) as client, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        next(client.generate("Go"))


def test_a_client_is_refused_a_request_for_no_choice(cluster):
    with Client([cluster.front.grpc_address]) as client:
        for n in (0, -1):
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                list(client.generate("Go", n=n))
