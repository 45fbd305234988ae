"""Stalled writers and restarts, with one real worker of each role."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from kvrelay.directory import schema
from support import saboteur
from support.faults import Fragile, mid_stream, sampled, signalled
from support.front import eventually

ROLES = ["prefill", "decode"]
PAGE_BYTES = 16 * 3 * 2 * 16 * 2 * 2  # tokens, layers, KV heads, padded head size, K and V, bf16


@pytest.fixture(scope="module")
def over_cma(tiny):
    with Fragile(tiny("llama"), ROLES) as fragile:
        yield fragile


@pytest.fixture(scope="module")
def without_cma(tiny):
    with Fragile(tiny("llama"), ROLES, env={"UCX_TLS": "posix,self"}) as fragile:
        yield fragile


@pytest.fixture(scope="module")
def over_tcp(tiny):
    with Fragile(tiny("llama"), ROLES, env={"UCX_TLS": "tcp"}) as fragile:
        yield fragile


@pytest.fixture(scope="module")
def unfenced(tiny):
    with Fragile(tiny("llama"), ROLES, decode_flags=["--no-fence"]) as fragile:
        yield fragile


@contextmanager
def stopped_mid_push(front, lengths):
    """Two handoffs stall. Gives a function that checks their replies."""
    requests = [sampled(i, length, max_tokens=8) for i, length in enumerate(lengths)]
    expected = [front.generate(**request, cache_salt="undisturbed") for request in requests]
    prefill = front.worker("prefill")
    salt = os.urandom(4).hex()

    def check():
        assert [reply.result() for reply in replies] == expected

    with ThreadPoolExecutor() as pool, signalled(prefill, saboteur.STOP_MID_PUSH):
        # Once the worker has answered, it has run its signal handler.
        front.cluster()
        replies = [pool.submit(front.generate, **request, cache_salt=salt) for request in requests]
        eventually(lambda: psutil.Process(prefill["pid"]).status() == psutil.STATUS_STOPPED)
        yield check


def decode(front):
    return front.workers("decode")[0]


@pytest.mark.parametrize("transport", ["over_cma", "without_cma", "over_tcp"])
def test_a_fenced_writers_late_bytes_reach_nobody(request, transport):
    front = request.getfixturevalue(transport).recovered()
    # These fill the pool, and so take the pages that the stalled writes were meant for.
    successors = [sampled(10 + i, 241, max_tokens=15) for i in range(4)]
    with stopped_mid_push(front, [200, 200]) as check_replies:
        check_replies()
        eventually(lambda: decode(front)["transfer"]["fences"] == 1)
        assert decode(front)["blocks"]["quarantined"] == 0
        expected = [front.generate(**request) for request in successors]
        received = decode(front)["transfer"]["bytes_received"]
    # The writer has woken, and takes its old writes for a success.
    eventually(
        lambda: [
            worker
            for worker in front.ready("prefill")
            if worker["transfer"]["bytes_sent"] > received
        ]
    )
    front.settle()
    assert [front.generate(**request) for request in successors] == expected
    assert decode(front)["transfer"]["bytes_received"] - received == len(successors) * PAGE_BYTES


def test_a_write_that_never_ends_is_given_up_though_both_workers_answer(over_cma):
    front = over_cma.recovered()
    request = sampled(15, max_tokens=8)
    expected = front.generate(**request)
    prefill = front.worker("prefill")
    fences = decode(front)["transfer"]["fences"]
    os.kill(prefill["pid"], saboteur.STALL)
    try:
        front.cluster()
        assert front.generate(**request, cache_salt="stalled") == expected
        eventually(lambda: decode(front)["transfer"]["fences"] > fences)
        # The write still holds its source pages.
        assert front.worker("prefill")["blocks"]["used"]
    finally:
        os.kill(prefill["pid"], saboteur.STALL)
    front.settle()


def test_a_window_is_unmapped_once_its_writer_cannot_write_and_not_before(over_cma):
    front = over_cma.recovered()
    maps = Path(f"/proc/{decode(front)['pid']}/maps")

    def pool_mappings():
        return {line.split()[0] for line in maps.read_text().splitlines() if "kvrelay-pool" in line}

    def covered(ranges):
        return [span for span in ranges if f"{span} rw-p " in maps.read_text()]

    front.generate(**sampled(40, max_tokens=1))
    before = pool_mappings()
    pid = front.worker("prefill")["pid"]
    with stopped_mid_push(front, [100, 100]) as check_replies:
        check_replies()
        eventually(lambda: covered(before) and not decode(front)["blocks"]["quarantined"])
        assert len(covered(before)) == 1
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not covered(before))

    over_cma.recovered().generate(**sampled(41, max_tokens=1))
    before = pool_mappings()
    assert len(before) >= 2  # the pool, the new writer's window, and any that pieces were read from
    os.kill(front.worker("prefill")["pid"], signal.SIGKILL)
    eventually(lambda: len(pool_mappings()) == len(before) - 1 and not covered(before))


def test_without_a_fence_pages_wait_in_quarantine_until_the_writer_drains(unfenced):
    front = unfenced.recovered()
    writer = front.worker("prefill")["id"]
    handoffs = schema.handoffs_key(decode(front)["id"])
    with stopped_mid_push(front, [200, 200]) as check_replies:
        check_replies()
        eventually(lambda: decode(front)["blocks"]["quarantined"] == 26)
        eventually(lambda: unfenced.redis.client.hvals(handoffs) == [writer.encode()] * 2)
        # This request takes all the pages that are left.
        assert len(front.generate(**sampled(5, 500)).ids) == 100
        assert decode(front)["blocks"]["quarantined"] == 26
    unfenced.recovered()
    assert decode(front)["transfer"]["fences"] == 0
    eventually(lambda: not unfenced.redis.client.exists(handoffs))


def test_without_a_fence_a_writers_exit_ends_the_quarantine(unfenced):
    front = unfenced.recovered()
    before = decode(front)["id"]
    pid = front.worker("prefill")["pid"]
    with stopped_mid_push(front, [100, 100]) as check_replies:
        os.kill(pid, signal.SIGKILL)
        check_replies()
    assert "14 pages are quarantined" in unfenced.output
    assert decode(unfenced.recovered())["id"] == before


def test_a_worker_past_the_quarantine_cap_restarts_and_loses_no_request(unfenced):
    front = unfenced.recovered()
    before = decode(front)["id"]
    # Neither prompt fits beside the quarantine.
    with stopped_mid_push(front, [450, 450]) as check_replies:
        check_replies()
        assert decode(front)["id"] != before
    assert "91% of the KV pool is in quarantine" in unfenced.output
    unfenced.recovered()


def test_requests_wait_for_the_only_decode_workers_replacement(over_cma):
    front = over_cma.recovered()
    requests = [sampled(20), sampled(21)]
    expected = front.generate_together(requests)
    # This process restarts the decode worker, but not while it is stopped.
    keeper = over_cma.workers[1].popen
    with ThreadPoolExecutor() as pool, mid_stream(front, requests[:1]) as replies:
        with signalled({"pid": keeper.pid}, signal.SIGSTOP):
            os.kill(decode(front)["pid"], signal.SIGKILL)
            eventually(lambda: front.http.get("/ready").status_code == 503)
            assert front.http.get("/health").status_code == 200
            newcomer = pool.submit(front.generate, **requests[1])
            eventually(lambda: front.counts()["queued"] == 1)
        assert [*replies(), newcomer.result()] == expected
    assert front.http.get("/ready").status_code == 200


def kill_and_await_replacement(front, victim):
    os.kill(victim["pid"], signal.SIGKILL)
    eventually(lambda: any(worker["id"] != victim["id"] for worker in front.ready(victim["role"])))


def test_ten_restarts_each_way_on_the_same_port(over_tcp):
    front = over_tcp.recovered()
    request = sampled(30, max_tokens=4)
    expected = front.generate(**request)
    for role in ["prefill"] * 10 + ["decode"] * 10:
        (other,) = (worker for worker in front.workers() if worker["role"] != role)
        victim = front.worker(role)
        kill_and_await_replacement(front, victim)
        assert front.generate(**request, cache_salt=victim["id"]) == expected
        assert front.worker(other["role"])["id"] == other["id"]
        assert decode(front)["prompt_tokens_computed"] == (
            other["prompt_tokens_computed"] if role == "prefill" else 0
        )
    front.settle()
