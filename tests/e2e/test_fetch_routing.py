"""The router has workers take KV from each other, for a prompt and for a draining worker's stream.

The model has a recurrent state, which can be neither wound back nor pieced together.
"""

import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.forks import forked
from support.front import Reply, eventually
from support.holding import Hold
from support.processes import Services
from support.tiny import random_ids

MODEL = "qwen3-next"
FLAGS = ["--kv-cache-tokens=2048", "--shutdown-timeout=600", "--hang-timeout=60"]
PATIENT = ["--crash-timeout=5", "--hang-timeout=60", "--audit-fraction=0"]


@pytest.fixture(scope="module")
def services(tiny):
    with Services(launch=forked) as services:
        commands = ([role, tiny(MODEL), *FLAGS] for role in ("prefill", "decode", "decode"))
        services.workers = services.start_workers(*commands)
        yield services


def start_front(services, workers, *flags):
    """Starts a router that has no Redis, and so knows only what it has placed itself."""
    known = [f"--worker={worker.address}" for worker in workers]
    return services.start_front(*known, *PATIENT, *flags, redis=False)


def computed(front):
    return Counter({worker["id"]: worker["prompt_tokens_computed"] for worker in front.workers()})


@pytest.mark.parametrize("has_prefill_worker", [True, False])
def test_each_turn_computes_only_its_new_tokens_though_workers_take_turns(
    services, has_prefill_worker
):
    workers = services.workers if has_prefill_worker else services.workers[1:]
    front = start_front(services, workers, "--placement=round-robin", "--disaggregate=always")
    salt = str(has_prefill_worker)
    history = []
    turns = []
    for seed in range(3):
        prompt = history + random_ids(70, seed)
        before = computed(front)
        reply = front.generate(prompt, max_tokens=40, cache_salt=salt)
        whole_pages_tokens = max(0, len(history) - 1) // 16 * 16
        assert reply.cached_tokens == whole_pages_tokens
        assert (computed(front) - before).total() == len(prompt) - whole_pages_tokens
        history = prompt + reply.ids
        turns.append((prompt, reply))
    for number, (prompt, reply) in enumerate(turns):
        assert front.generate(prompt, max_tokens=40, cache_salt=f"cold-{salt}-{number}") == reply
    front.settle()


def test_a_turn_that_parts_within_the_last_reply_gets_the_snapshot_of_the_last_prompt(
    services, tiny
):
    """The decode worker holds the most pages, but only the prefill worker has a snapshot."""
    workers = [*services.workers, *services.start_workers(["prefill", tiny(MODEL), *FLAGS])]
    front = start_front(services, workers, "--placement=round-robin", "--disaggregate=always")
    prompt = random_ids(100, 7)
    reply = front.generate(prompt, max_tokens=60)
    next_prompt = prompt + reply.ids[:30] + random_ids(20, 8)
    next_reply = front.generate(next_prompt)
    assert next_reply.cached_tokens == 96
    assert next_reply == front.generate(next_prompt, cache_salt="cold")
    front.settle()


def test_a_draining_worker_gives_its_streams_away_and_exits_early(services, tiny, tmp_path):
    hold = Hold(tmp_path)
    (leaving,) = services.start_workers(["decode", tiny(MODEL), *FLAGS], program=hold.program)
    staying = services.workers[1]
    front = start_front(
        services, [leaving, staying], "--placement=round-robin", "--max-migrations=0"
    )
    requests = [
        {"prompt": random_ids(length, length), "max_tokens": 60, "temperature": 1, "seed": length}
        for length in (40, 75, 91, 130)
    ]
    reference = start_front(services, [staying])
    expected = [reference.generate(**request, cache_salt="undisturbed") for request in requests]

    with ThreadPoolExecutor(1) as pool:
        with hold.at(21) as count_held:
            replies = pool.submit(front.generate_together, requests)
            eventually(lambda: count_held() == 2 and front.counts()["open"] == 2)
        before = computed(reference)
        leaving.popen.terminate()
        assert replies.result(30) == expected
    assert leaving.popen.wait(60) == 0
    assert computed(reference) == before
    counts = front.counts()
    assert (counts["handovers"], counts["migrations"], counts["prefill_retries"]) == (2, 2, 0)
    reference.settle()


def test_a_drained_worker_waits_until_its_router_has_read_the_last_tokens(services, tiny):
    (leaving,) = services.start_workers(["decode", tiny(MODEL), *FLAGS])
    front = start_front(services, [leaving], "--recovery-timeout=0")
    stream = front.stream(random_ids(20, 0), max_tokens=300, logprobs=20)
    first = next(stream)
    front.router.popen.send_signal(signal.SIGSTOP)
    try:
        leaving.popen.terminate()
        leaving.expect("Draining")
        with pytest.raises(subprocess.TimeoutExpired):
            leaving.popen.wait(2)
    finally:
        front.router.popen.send_signal(signal.SIGCONT)
    assert len(Reply.of([first, *stream]).ids) == 300
    assert leaving.popen.wait(30) == 0
