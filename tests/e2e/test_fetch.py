"""KV moves between real workers in every direction. The tests play the router."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

from kvrelay.proto.v1 import worker_pb2
from support import saboteur, staged_worker
from support.forks import forked, forked_with_torch
from support.front import eventually
from support.holding import Hold
from support.processes import Services, free_port
from support.sessions import Session, new_request
from support.tiny import random_ids

PAGE = 16
SMALL = ["--kv-cache-tokens=1024", "--max-num-batched-tokens=64", "--grpc-port=0"]
PATIENT = "--hang-timeout=200"  # No fetch is late, however busy the machine is.
MODELS = {"dense": "llama", "windowed": "gemma3", "latent": "glm5", "hybrid": "qwen3-next"}


def start(services, *commands, **options):
    workers = services.start_workers(*commands, redis=False, **options)
    return [services.enter_context(Session(worker)) for worker in workers]


def ids(tokens):
    return [token.id for token in tokens]


def cold_reply(worker, prompt, **options):
    """Under a salt of its own, a request finds no page anywhere, and leaves none for others."""
    request = new_request(prompt, **options)
    request.cache_salt = request.id
    return worker.generate(request)


@contextmanager
def computing(worker, tokens):
    """Checks that exactly so many prompt tokens go through the worker's model."""
    before = worker.computed()
    yield
    assert worker.computed() - before == tokens


def paused_reply(worker, hold, prompt, tokens, max_tokens):
    """Returns a request that is paused after so many tokens, and the one that goes on from it."""
    request = new_request(prompt, max_tokens=max_tokens)
    with hold.at(tokens) as held_count:
        worker.submit(request)
        eventually(held_count)
    worker.send(pause=request.id)
    eventually(lambda: request.id in worker.reported.paused)
    resumed = ids(worker.tokens(request))
    return request, new_request(prompt, max_tokens=max_tokens, resumed=resumed)


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    return Hold(tmp_path_factory.mktemp("hold"))


@pytest.fixture(scope="module", params=MODELS)
def pair(tiny, hold, request):
    flags = [tiny(MODELS[request.param]), *SMALL, PATIENT]
    with Services(launch=forked) as services:
        yield start(services, ["prefill", *flags], ["decode", *flags], program=hold.program)


@pytest.mark.parametrize("new_tokens", [3, 60])  # A handoff's margin reaches back beyond three.
def test_prefill_takes_the_last_turn_from_decode(pair, new_tokens):
    prefill, decode = pair
    first_turn = new_request(random_ids(100, 100 + new_tokens), max_tokens=70)
    prefill.hand_off(first_turn, decode)
    history = [*first_turn.prompt, *ids(decode.reply(first_turn))]
    prompt = history + random_ids(new_tokens, 2)
    expected = cold_reply(decode, prompt)

    second_turn = new_request(prompt)
    whole_pages_tokens = (len(history) - 1) // PAGE * PAGE
    with computing(prefill, len(prompt) - whole_pages_tokens), computing(decode, 0):
        prefill.hand_off(second_turn, decode, holder=decode.as_holder)
        assert decode.reply(second_turn) == expected
    assert decode.outputs[second_turn.id][0].cached_tokens == whole_pages_tokens
    for worker in pair:
        worker.settle()


def test_a_worker_takes_a_prefix_from_a_peer(pair):
    holder, fetcher = pair
    prompt = random_ids(500, 3)  # The holder lends this in several pieces.
    expected = holder.generate(new_request(prompt))
    with computing(fetcher, 500 % PAGE), computing(holder, 0):
        assert fetcher.generate(new_request(prompt), holder=holder.as_holder) == expected
    fetched = fetcher.status().tiers["peer"]
    assert fetched.hits >= 500 // PAGE and not fetched.failures
    assert fetched.bytes_read == holder.status().tiers["peer"].bytes_written > 0

    # Another tenant's request is offered nothing.
    with computing(fetcher, 500):
        other = new_request(prompt, salt="other")
        assert fetcher.generate(other, holder=holder.as_holder) == expected
    for worker in pair:
        worker.settle()


@pytest.mark.parametrize("tokens_so_far", [1, 70, 71])  # With 70, the reply fills its last page.
def test_a_paused_reply_goes_on_in_another_worker_with_its_kv(pair, hold, tokens_so_far):
    taker, giver = pair
    prompt = random_ids(90, 10 + tokens_so_far)
    expected = cold_reply(giver, prompt, max_tokens=100)
    old, new = paused_reply(giver, hold, prompt, tokens_so_far, max_tokens=100)
    if tokens_so_far == 71:  # This evicts whatever is only cached, which takes a while.
        cold_reply(giver, random_ids(700, 4), max_tokens=1)
    with computing(taker, 0), computing(giver, 0):
        giver.hand_off(new, taker, replaces=old.id)
        assert giver.tokens(old) + taker.reply(new) == expected
    giver.send(cancel=old.id)
    for worker in pair:
        worker.settle()


def test_a_paused_reply_that_nobody_takes_goes_on_where_it_is(pair, hold):
    _, decode = pair
    prompt = random_ids(90, 5)
    expected = cold_reply(decode, prompt, max_tokens=40)
    old, new = paused_reply(decode, hold, prompt, 3, max_tokens=40)
    with computing(decode, 0):
        assert decode.tokens(old) + decode.generate(new, replaces=old.id) == expected
    decode.send(cancel=old.id)
    decode.settle()


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_holder_lends_pages_that_only_its_tiers_have(tiny, tmp_path, tier):
    decode = ["decode", tiny("gemma3"), *SMALL, PATIENT]
    flag = "--kv-offloading-size=0.05" if tier == "host" else f"--kv-disk-cache={tmp_path}"
    with Services(launch=forked) as services:
        holder, fetcher = start(services, [*decode, flag], decode)
        prompt = random_ids(300, 1)
        expected = holder.generate(new_request(prompt))
        eventually(lambda: holder.status().tiers[tier].pages > 300 // PAGE)
        holder.settle()
        for seed in (2, 3):
            holder.generate(new_request(random_ids(900, seed), max_tokens=1))
        holder.settle()
        with computing(fetcher, 300 % PAGE), computing(holder, 0):
            assert fetcher.generate(new_request(prompt), holder=holder.as_holder) == expected
        assert holder.status().tiers[tier].hits >= 300 // PAGE


def test_kv_moves_both_ways_between_unequal_tensor_parallel_sizes(tiny, hold):
    decode = ["decode", tiny("qwen3-next"), *SMALL, PATIENT, "--dtype=float32"]
    ranks = ["-tp=2", "--nnodes=2", f"--master-port={free_port()}"]

    def assert_close(got, expected):
        assert ids(got) == ids(expected)
        logprobs = [[token.logprob for token in each] for each in (got, expected)]
        np.testing.assert_allclose(*logprobs, atol=3e-4)

    with Services(launch=forked_with_torch) as services:
        services.start(*decode, *ranks, "--node-rank=1", redis=False)
        pair = start(services, decode, [*decode, *ranks, "--node-rank=0"], program=hold.program)
        for seed, (giver, taker) in enumerate([pair, reversed(pair)]):
            prompt = random_ids(150, seed)
            expected = giver.generate(new_request(prompt, max_tokens=20))
            with computing(taker, 150 % PAGE):
                request = new_request(prompt, max_tokens=20)
                assert_close(taker.generate(request, holder=giver.as_holder), expected)

            prompt = random_ids(70, 10 + seed)
            expected = cold_reply(giver, prompt, max_tokens=20)
            old, new = paused_reply(giver, hold, prompt, 5, max_tokens=20)
            with computing(taker, 0), computing(giver, 0):
                giver.hand_off(new, taker, replaces=old.id)
                assert_close(giver.tokens(old) + taker.reply(new), expected)


def test_two_workers_fetch_from_each_other_at_once_through_staging_buffers(tiny):
    decode = ["decode", tiny("gemma3"), *SMALL, PATIENT]
    with Services({"UCX_TLS": "tcp"}, launch=forked_with_torch) as services:
        pair = start(services, decode, decode, program=staged_worker.STAGED_WORKER)
        prompts = [random_ids(200, seed) for seed in (1, 2)]
        expected = [pair[index].generate(new_request(prompts[index])) for index in (0, 1)]
        requests = list(map(new_request, prompts))
        with computing(pair[0], 200 % PAGE), computing(pair[1], 200 % PAGE):
            pair[1].submit(requests[0], holder=pair[0].as_holder)
            pair[0].submit(requests[1], holder=pair[1].as_holder)
            assert [pair[1].reply(requests[0]), pair[0].reply(requests[1])] == expected
        for worker in pair:
            assert "through pinned host memory" in worker.process.output
            worker.settle()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_holder_that_is_lost_in_a_fetch_costs_only_a_recompute(tiny, fault):
    decode = ["decode", tiny("llama"), *SMALL, PATIENT if fault == "killed" else "--hang-timeout=6"]
    with Services(launch=forked) as services:
        holder, fetcher = start(services, decode, decode, program=saboteur.SLOWED)
        opening = new_request([1, 2], max_tokens=1)
        holder.hand_off(opening, fetcher)  # The fetch need not wait for a link to open.
        fetcher.reply(opening)
        prompt = random_ids(200, 1)
        expected = holder.generate(new_request(prompt))
        holder.process.popen.send_signal(saboteur.STALL)
        holder.settle()  # Once it has answered, it has run its signal handler.

        request = new_request(prompt)
        with computing(fetcher, 200):
            fetcher.submit(request, holder=holder.as_holder)
            eventually(lambda: holder.status().blocks.used)
            holder.process.popen.send_signal(
                signal.SIGKILL if fault == "killed" else signal.SIGSTOP
            )
            assert fetcher.reply(request) == expected
        fetcher.settle()
        status = fetcher.status()
        assert (status.tiers["peer"].failures, status.transfer.fences) == (1, 1)
        assert not fetcher.reported.abandoned
        assert fetcher.process.output.count("A fetch from") == 1

        if fault == "frozen":  # Its late write must not reach the pages that are in use again.
            holder.process.popen.send_signal(saboteur.STALL)
            holder.process.popen.send_signal(signal.SIGCONT)
            holder.settle()
            assert fetcher.generate(new_request(prompt)) == expected


def test_a_drained_holder_finishes_its_fetches_and_begins_no_other(tiny):
    decode = ["decode", tiny("llama"), *SMALL, PATIENT, "--shutdown-timeout=200"]
    with Services(launch=forked) as services:
        holder, fetcher = start(services, decode, decode, program=saboteur.SLOWED)
        prompts = [random_ids(100, seed) for seed in (1, 2)]
        expected = [holder.generate(new_request(prompt)) for prompt in prompts]
        holder.process.popen.send_signal(saboteur.STALL)
        holder.settle()
        early, late = map(new_request, prompts)
        with computing(fetcher, 100 % PAGE + 100):
            fetcher.submit(early, holder=holder.as_holder)
            eventually(lambda: holder.status().blocks.used)
            holder.process.popen.terminate()
            eventually(lambda: holder.reported.draining)
            assert fetcher.generate(late, holder=holder.as_holder) == expected[1]
            holder.process.popen.send_signal(saboteur.STALL)
            assert fetcher.reply(early) == expected[0]
        assert "it has drained" in fetcher.process.output
        eventually(lambda: holder.reported.is_last)


@pytest.mark.parametrize("environment", [{}, {"UCX_TLS": "tcp"}], ids=["cma", "tcp"])
def test_a_fetcher_that_freezes_costs_its_holder_no_request(tiny, environment):
    decode = ["decode", tiny("llama"), *SMALL]
    commands = [[*decode, "--hang-timeout=3", "--max-quarantine=0"], *[[*decode, PATIENT]] * 2]
    with Services(environment, launch=forked) as services:
        holder, fetcher, bystander = start(services, *commands, program=saboteur.SLOWED)
        prompt = random_ids(200, 1)
        expected = holder.generate(new_request(prompt))
        holder.process.popen.send_signal(saboteur.STALL)
        holder.settle()
        request = new_request(prompt)
        fetcher.submit(request, holder=holder.as_holder)
        eventually(lambda: holder.status().blocks.used)
        fetcher.process.popen.send_signal(signal.SIGSTOP)
        try:
            holder.process.popen.send_signal(saboteur.STALL)
            handed_off = new_request(prompt)
            holder.hand_off(handed_off, bystander)
            assert bystander.reply(handed_off) == expected
            fills_the_pool = new_request(random_ids(1010, 2))
            assert len(holder.generate(fills_the_pool)) == 12
            assert f"Fenced {fetcher.id} in a fetch" in holder.process.output
            holder.settle()
        finally:
            fetcher.process.popen.send_signal(signal.SIGCONT)
        assert fetcher.reply(request) == expected

        # The window through which the fenced piece was read shows the pool again.
        eventually(lambda: holder.status().tiers["peer"].bytes_written)
        prompt = random_ids(200, 3)
        expected = holder.generate(new_request(prompt))
        with computing(bystander, 200 % PAGE):
            assert bystander.generate(new_request(prompt), holder=holder.as_holder) == expected
        assert not holder.reported.draining
        fetcher.settle()


@pytest.mark.parametrize("pair", ["dense"], indirect=True)
def test_a_holder_that_is_gone_is_asked_only_once(pair):
    prefill, decode = pair
    failures = decode.status().tiers["peer"].failures
    gone = worker_pb2.Holder(id="decode-gone", address=prefill.address)
    for seed in (20, 21):
        prompt = random_ids(50, seed)
        assert decode.generate(new_request(prompt), holder=gone) == cold_reply(decode, prompt)
    assert decode.status().tiers["peer"].failures == failures + 1
    assert f"it is gone, and {prefill.id} has its address" in decode.process.output
