"""What a router checks in a resumed request, and what a caller keeps and decides."""

import asyncio
import random
from datetime import datetime
from unittest import mock

import pytest

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import CannotResumeError, RequestError, UnavailableError
from kvrelay.proto.v1.inference_pb2 import (
    FINISH_REASON_ABORT,
    FINISH_REASON_STOP,
    GenerateRequest,
    GenerateResponse,
)
from kvrelay.resume import ResumeLimits, Resumer
from kvrelay.services.gateway.budget import MemoryBudget
from kvrelay.services.gateway.outgoing import OutgoingRequest
from kvrelay.services.router.frontend import input_processor
from kvrelay.services.router.frontend.resuming import make_key
from kvrelay.services.router.grpc.choice_writer import ChoiceWriter
from support.frontend import check_request, served_model
from support.tiny import TEMPLATE

CHAT = {"chat": {"messages": [{"role": "user", "content": "Hi"}]}}
LIMITS = ResumeLimits(2, 10, "the count", "the timeout")
EOS = 257


def resume_of(checked, cached_tokens=0, **choice):
    key = make_key(checked.origin, cached_tokens=cached_tokens, arithmetic="")
    return {"attempt": 1, "choices": [{"resume_key": key, "token_ids": [65]} | choice]}


def test_a_template_that_writes_the_date_keeps_the_first_one():
    model = served_model("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    with mock.patch.object(input_processor, "datetime") as clock:
        clock.now.return_value = datetime(1999, 12, 31, 23, 59)
        first = check_request(model, **CHAT)
    resumed = check_request(model, resume=resume_of(first), **CHAT)
    assert model.vocabulary.decode(list(resumed.worker_request(0).prompt)).startswith("1999-12-31")
    assert resumed.worker_request(0).sampling == first.worker_request(0).sampling


@pytest.mark.parametrize(
    "change",
    [{"template": "!" + TEMPLATE}, {"tool_call_parser": "hermes"}, {"temperature": 0.5}, {}],
    ids=["template", "parser", "defaults", "weights"],
)
def test_a_router_that_would_give_another_reply_refuses_to_resume(change):
    request = GenerateRequest(resume=resume_of(check_request(served_model(), **CHAT)), **CHAT)
    identity = b"" if change else b"other weights"
    checking = input_processor.process_request(
        request, served_model(**change), 8192, RouterApiOptions(), identity=identity
    )
    with pytest.raises(CannotResumeError, match="have changed"):
        asyncio.run(checking)


def test_a_router_with_another_context_length_resumes():
    model = served_model()
    resume = resume_of(check_request(model, 100, **CHAT))
    assert check_request(model, 200, resume=resume, **CHAT).resume.choices[0].token_ids == [65]


def test_a_reply_that_is_longer_than_the_context_is_refused_before_it_is_replayed():
    model = served_model()
    resume = resume_of(check_request(model, text="Go"), token_ids=[65] * 100)
    with pytest.raises(CannotResumeError, match="longer than"):
        check_request(model, 100, text="Go", resume=resume)


@pytest.mark.parametrize(
    ("choice", "fields", "message"),
    [
        ({"index": 1}, {}, "index"),
        ({"index": -1}, {}, "index"),
        ({"token_ids": []}, {}, "no token"),
        ({"token_ids": [-1]}, {}, "vocabulary"),
        ({"token_ids": [10**6]}, {}, "vocabulary"),
        ({"token_ids": [65] * 6}, {}, "limit is 5"),
        ({"token_ids": [65, EOS]}, {}, "is_finished"),
        ({"is_finished": True}, {}, "nothing is left"),
        ({"resume_key": b""}, {}, "resume_key"),
        ({"resume_key": b"\xff"}, {}, "resume_key"),
        ({"resume_key": b"a" * 5000}, {}, "resume_key"),
        ({"cached_tokens": 3}, {}, "resume_key"),
        ({}, {"attempt": 0}, "attempt"),
        ({}, {"elapsed_s": -1}, "elapsed_s"),
        ({}, {"elapsed_s": float("nan")}, "elapsed_s"),
        ({}, {"choices": [{}] * 1025}, "1024"),
    ],
)
def test_a_bad_resume_is_refused_with_its_cause(choice, fields, message):
    model = served_model()
    request = {"text": "Go", "sampling": {"max_tokens": 5}}
    resume = resume_of(check_request(model, **request), **choice) | fields
    with pytest.raises(RequestError, match=message):
        check_request(model, resume=resume, **request)


def test_choices_must_be_distinct_and_of_one_request():
    model = served_model()
    request = {"text": "Go", "sampling": {"n": 2}}
    (first,) = resume_of(check_request(model, **request))["choices"]
    (stranger,) = resume_of(check_request(model, **request), index=1)["choices"]
    for second, message in [(first, "twice"), (stranger, "different requests")]:
        with pytest.raises(RequestError, match=message):
            check_request(model, resume={"attempt": 1, "choices": [first, second]}, **request)


def test_the_event_loop_runs_during_a_long_replay():
    model = served_model()
    count = 20_000
    resume = resume_of(check_request(model, text="Go"), token_ids=[65] * count, output_chars=count)
    request = check_request(model, 2 * count, text="Go", resume=resume)

    async def count_turns():
        writer = ChoiceWriter("r", request, 0, send=None, deltas=None)
        replaying = asyncio.create_task(writer.replay(request.resume.choices[0]))
        turns = 0
        while not replaying.done():
            await asyncio.sleep(0)
            turns += 1
        replaying.result()
        assert writer.take_response().usage.completion_tokens == count
        return turns

    assert asyncio.run(count_turns()) >= 20


def test_only_routers_that_were_not_told_to_stop_count_against_a_request():
    resumer = Resumer("r", 1, LIMITS, now_s=0)
    for was_stopped in (True, False, True, False, True):
        resumer.on_router_lost(0, was_stopped=was_stopped)
    with pytest.raises(UnavailableError, match="the count is 2"):
        resumer.on_router_lost(0)


def test_a_wait_ends_at_its_timeout_unless_it_is_seen_to_be_worthwhile():
    def give_up_time_s(worthwhile_until_s):
        resumer = Resumer("r", 1, LIMITS, now_s=0)
        now_s = 100
        resumer.on_router_lost(now_s)
        with pytest.raises(UnavailableError, match=r"the timeout.*Full"):
            while True:
                resumer.count_wait_from(min(now_s, worthwhile_until_s))
                now_s += resumer.pause_s(now_s, "Full.")
        return now_s

    assert give_up_time_s(0) == pytest.approx(110)
    assert give_up_time_s(150) == pytest.approx(160)


def test_a_router_that_starts_the_reply_again_is_not_spliced_on():
    resumer = Resumer("r", 1, LIMITS, now_s=0)
    resumer.add_output(GenerateResponse(token_ids=[1], resume_key=b"key"))
    resumer.on_router_lost(0)
    with pytest.raises(UnavailableError, match="cannot resume"):
        resumer.add_output(GenerateResponse(token_ids=[1]))


def test_an_abort_without_a_router_ends_each_open_choice_and_breaks_its_open_call():
    resumer = Resumer("r", 3, LIMITS, now_s=0)
    resumer.add_output(GenerateResponse(index=0, finish_reason=FINISH_REASON_STOP))
    resumer.add_output(GenerateResponse(index=1, token_ids=[4, 5], parts=[{"arguments": "{"}]))
    begun, not_begun = resumer.aborted_endings()
    assert (begun.index, not_begun.index) == (1, 2)
    assert begun.finish_reason == not_begun.finish_reason == FINISH_REASON_ABORT
    assert begun.usage.completion_tokens == 2
    assert [part.call_end.is_broken for part in begun.parts] == [True]


def test_copies_are_compressed_under_pressure_and_then_the_largest_is_dropped():
    rng = random.Random(0)
    words = [rng.randbytes(4).hex() for _ in range(100)]
    ordinary = [GenerateRequest(text=" ".join(rng.choices(words, k=11_000))) for _ in range(24)]
    greedy = GenerateRequest(text=rng.randbytes(600_000).hex())
    budget = MemoryBudget(1 << 20)
    assert sum(request.ByteSize() for request in ordinary) > 2 * budget.capacity_bytes

    async def keep(request):
        released = asyncio.Event()
        outgoing = OutgoingRequest(request, release_memory=released.set)
        outgoing.keep_in(budget)
        await released.wait()
        assert budget.used_bytes <= budget.capacity_bytes
        return outgoing

    async def check():
        dropped = await keep(greedy)
        assert await dropped.serialized() == greedy.SerializeToString()
        kept = [await keep(request) for request in ordinary]
        with pytest.raises(UnavailableError, match="--resume-buffer-mib"):
            await dropped.serialized()
        for outgoing, request in zip(kept, ordinary, strict=True):
            assert await outgoing.serialized() == request.SerializeToString()
            outgoing.drop()
        assert budget.used_bytes == 0

    asyncio.run(check())
