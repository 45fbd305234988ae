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
    prefill, salt = front.worker("prefill"), os.urandom(4).hex()

    def check():
        assert [reply.result() for reply in replies] == expected

    with ThreadPoolExecutor() as pool, signalled(prefill, saboteur.STOP_MID_PUSH):
        front.cluster()  # the worker has run its signal handler once it has answered
        replies = [pool.submit(front.generate, **r, cache_salt=salt) for r in requests]
        eventually(lambda: psutil.Process(prefill["pid"]).status() == psutil.STATUS_STOPPED)
        yield check


def decode(front):
    return front.workers("decode")[0]


@pytest.mark.parametrize("transport", ["over_cma", "without_cma", "over_tcp"])
def test_a_fenced_writers_late_bytes_reach_nobody(request, transport):
    front = request.getfixturevalue(transport).recovered()
    heirs = [sampled(10 + i, 241, max_tokens=15) for i in range(4)]  # they fill the pool
    with stopped_mid_push(front, [200, 200]) as check_replies:
        check_replies()
        eventually(lambda: decode(front)["transfer"]["fences"] == 1)
        assert decode(front)["blocks"]["quarantined"] == 0
        expected = [front.generate(**heir) for heir in heirs]
        received = decode(front)["transfer"]["bytes_received"]
    # The writer has woken, and takes its old writes for a success.
    eventually(
        lambda: [w for w in front.ready("prefill") if w["transfer"]["bytes_sent"] > received]
    )
    front.settle()
    assert [front.generate(**heir) for heir in heirs] == expected
    page_bytes = 16 * 3 * 2 * 16 * 2 * 2
    assert decode(front)["transfer"]["bytes_received"] - received == len(heirs) * page_bytes


def test_a_write_that_never_ends_is_given_up_though_both_workers_answer(over_cma):
    front, request = over_cma.recovered(), sampled(15, max_tokens=8)
    expected, prefill = front.generate(**request), front.worker("prefill")
    fences = decode(front)["transfer"]["fences"]
    os.kill(prefill["pid"], saboteur.STALL)
    try:
        front.cluster()
        assert front.generate(**request, cache_salt="stalled") == expected
        eventually(lambda: decode(front)["transfer"]["fences"] > fences)
        assert front.worker("prefill")["blocks"]["used"]  # the write's source pages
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
    assert len(before) == 2  # the pool, and the new writer's window
    os.kill(front.worker("prefill")["pid"], signal.SIGKILL)
    eventually(lambda: len(pool_mappings()) == 1 and not covered(before))


def test_without_a_fence_pages_wait_in_quarantine_until_the_writer_drains(unfenced):
    front = unfenced.recovered()
    writer, handoffs = front.worker("prefill")["id"], schema.handoffs_key(decode(front)["id"])
    with stopped_mid_push(front, [200, 200]) as check_replies:
        check_replies()
        eventually(lambda: decode(front)["blocks"]["quarantined"] == 26)
        eventually(lambda: unfenced.redis.client.hvals(handoffs) == [writer.encode()] * 2)
        assert len(front.generate(**sampled(5, 500)).ids) == 100  # takes every other page
        assert decode(front)["blocks"]["quarantined"] == 26
    unfenced.recovered()
    assert decode(front)["transfer"]["fences"] == 0
    eventually(lambda: not unfenced.redis.client.exists(handoffs))


def test_without_a_fence_a_writers_exit_ends_the_quarantine(unfenced):
    front = unfenced.recovered()
    before, pid = decode(front)["id"], front.worker("prefill")["pid"]
    with stopped_mid_push(front, [100, 100]) as check_replies:
        os.kill(pid, signal.SIGKILL)
        check_replies()
    assert "14 pages are quarantined" in unfenced.output
    assert decode(unfenced.recovered())["id"] == before


def test_a_worker_past_the_quarantine_cap_restarts_and_loses_no_request(unfenced):
    front = unfenced.recovered()
    before = decode(front)["id"]
    with stopped_mid_push(front, [450, 450]) as check_replies:  # neither fits beside the quarantine
        check_replies()
        assert decode(front)["id"] != before
    assert "91% of the KV pool is in quarantine" in unfenced.output
    unfenced.recovered()


def test_requests_wait_for_the_only_decode_workers_replacement(over_cma):
    front, requests = over_cma.recovered(), [sampled(20), sampled(21)]
    expected = front.generate_together(requests)
    keeper = over_cma.workers[1].popen  # which restarts nothing while it is stopped
    with ThreadPoolExecutor() as pool, mid_stream(front, requests[:1]) as replies:
        with signalled({"pid": keeper.pid}, signal.SIGSTOP):
            os.kill(decode(front)["pid"], signal.SIGKILL)
            eventually(lambda: front.http.get("/ready").status_code == 503)
            assert front.http.get("/health").status_code == 200
            newcomer = pool.submit(front.generate, **requests[1])
            eventually(lambda: front.counts()["queued"] == 1)
        assert [*replies(), newcomer.result()] == expected
    assert front.http.get("/ready").status_code == 200


def test_ten_restarts_each_way_on_the_same_port(over_tcp):
    front, request = over_tcp.recovered(), sampled(30, max_tokens=4)
    expected = front.generate(**request)
    for role in ["prefill"] * 10 + ["decode"] * 10:
        (other,) = (worker for worker in front.workers() if worker["role"] != role)
        victim = front.worker(role)
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: [w for w in front.ready(role) if w["id"] != victim["id"]])  # noqa: B023
        assert front.generate(**request, cache_salt=victim["id"]) == expected
        assert front.worker(other["role"])["id"] == other["id"]
        assert decode(front)["prompt_tokens_computed"] == (
            other["prompt_tokens_computed"] if role == "prefill" else 0
        )
    front.settle()
