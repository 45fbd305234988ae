"""A reply that is resumed at any token equals the undisturbed one. These tests speak plain gRPC."""

import json
import random
from collections import defaultdict
from itertools import islice

import grpc
import pytest

from kvrelay.proto.v1.inference_pb2 import (
    FINISH_REASON_ABORT,
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    GenerateRequest,
    GenerateResponse,
)
from kvrelay.proto.v1.inference_pb2_grpc import InferenceStub
from kvrelay.resume import ResumeLimits, Resumer, count_choices

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}}
WEATHER = {"name": "weather", "parameters_json": json.dumps(CITY)}
ASK = {"role": "user", "content": "Weather?"}
ONE_CALL = {"messages": [ASK], "tools": [WEATHER]}
TWO_CALLS = {"messages": [ASK, {"role": "assistant", "content": "Hm."}, ASK], "tools": [WEATHER]}
RANDOM = {"max_tokens": 24, "temperature": 1.5, "ignore_eos": True}
# Each case has a request's fields, and the finish that shows that it went as the case intends.
CASES = {
    "whole calls": ({"chat": ONE_CALL}, FINISH_REASON_TOOL_CALLS),
    "streamed calls": ({"chat": TWO_CALLS, "return_parts": True}, FINISH_REASON_TOOL_CALLS),
    "a call that is cut off": (
        {"chat": TWO_CALLS, "return_parts": True, "sampling": {"max_tokens": 14}},
        FINISH_REASON_LENGTH,
    ),
    "stop strings": (
        {"chat": ONE_CALL, "sampling": {"stop": ["I need the money", "e moment."]}},
        FINISH_REASON_STOP,
    ),
    "min_tokens": (
        {"chat": ONE_CALL, "sampling": {"stop": ["e"], "min_tokens": 6}},
        FINISH_REASON_STOP,
    ),
    "a grammar": (
        {"text": "Go", "sampling": {"structured_output": {"regex": "[a-zé€]{12}"}, "n": 2}},
        FINISH_REASON_STOP,
    ),
    "logprobs, echo and penalties": (
        {
            "text": "A prompt of more than one page, to be found in the cache.",
            "echo": True,
            "return_prompt_token_ids": True,
            "sampling": RANDOM | {"logprobs": 2, "prompt_logprobs": 1, "frequency_penalty": 1},
        },
        FINISH_REASON_LENGTH,
    ),
    "many choices": (
        {
            "prompts": {"prompts": [{"text": "a"}, {"text": "b"}]},
            "sampling": RANDOM | {"n": 3, "max_tokens": 9, "repetition_penalty": 1.3},
        },
        FINISH_REASON_LENGTH,
    ),
    "few messages": ({"chat": ONE_CALL, "few_messages": True}, FINISH_REASON_TOOL_CALLS),
}


@pytest.fixture
def stub(agent):
    with grpc.insecure_channel(agent.grpc_address) as channel:
        yield InferenceStub(channel)
    agent.settle()


def new_resumer(request):
    limits = ResumeLimits(10_000, 60, "max_resumes", "timeout")
    return Resumer(request.request_id, count_choices(request), limits, now_s=0)


def next_request(request, resumer):
    resumed = GenerateRequest()
    resumed.CopyFrom(request)
    resumed.MergeFrom(resumer.additions(now_s=0))
    return resumed


def with_cuts(stub, request, messages_per_call):
    """Returns a reply's messages, and the number of calls. Each call is dropped after a few."""
    resumer = new_resumer(request)
    responses = []
    while not resumer.is_complete:
        call = stub.Generate(next_request(request, resumer), timeout=120)
        for response in islice(call, messages_per_call()):
            resumer.add_output(response)
            responses.append(response)
        call.cancel()
        resumer.on_router_lost(now_s=0)
    return responses, resumer.lost_routers


def whole_choices(responses):
    """Returns each choice's messages as one, with every field but the ids and the key."""
    by_index = defaultdict(list)
    for response in responses:
        by_index[response.index].append(response)
    return {index: merged(messages) for index, messages in by_index.items()}


def merged(messages):
    whole = GenerateResponse()
    for message in messages:
        whole.MergeFrom(message)
    for name in ("text", "reasoning", "prompt_text", "model"):
        setattr(whole, name, "".join(getattr(message, name) for message in messages))
    for name in ("request_id", "resume_key", "parts"):
        whole.ClearField(name)
    for call in whole.tool_calls:
        call.ClearField("id")
    for part in (part for message in messages for part in message.parts):
        kind = part.WhichOneof("kind")
        is_text = kind in ("text", "reasoning", "arguments")
        if is_text and whole.parts and whole.parts[-1].HasField(kind):
            setattr(whole.parts[-1], kind, getattr(whole.parts[-1], kind) + getattr(part, kind))
        elif kind == "call_start":
            whole.parts.add(call_start={"name": part.call_start.name})
        else:
            whole.parts.append(part)
    return whole


@pytest.mark.parametrize("name", CASES)
def test_a_reply_that_is_resumed_at_every_token_equals_the_undisturbed_one(stub, name):
    fields, finish = CASES[name]
    request = GenerateRequest(**fields)
    request.sampling.seed = 7
    rng = random.Random(name)

    def in_cold_cache(salt):
        request.cache_salt = f"{name}, {salt}"
        return request

    expected = whole_choices(stub.Generate(in_cold_cache("undisturbed")))
    assert {choice.finish_reason for choice in expected.values()} == {finish}
    token_count = sum(len(choice.token_ids) for choice in expected.values())

    responses, call_count = with_cuts(stub, in_cold_cache("every token"), lambda: 1)
    assert call_count == token_count
    assert whole_choices(responses) == expected
    assert len({response.request_id for response in responses}) == 1

    responses, _ = with_cuts(stub, in_cold_cache("at random"), lambda: rng.randint(1, 9))
    assert whole_choices(responses) == expected


def test_a_reply_without_a_seed_goes_on_with_the_one_that_its_router_chose(stub):
    request = GenerateRequest(text="Go", sampling=RANDOM | {"n": 2})
    responses = list(stub.Generate(request))
    resumer = new_resumer(request)
    resumer.add_output(responses[0])
    resumer.on_router_lost(now_s=0)
    rest = stub.Generate(next_request(request, resumer))
    assert whole_choices([responses[0], *rest]) == whole_choices(responses)
    assert whole_choices(stub.Generate(request)) != whole_choices(responses)


def test_only_a_later_call_for_the_same_request_replaces_one_that_is_still_open(agent, stub):
    request = GenerateRequest(request_id="twice", text="Go", sampling=RANDOM | {"n": 16})
    request.sampling.max_tokens = 4000  # It must not end by itself.
    resumer = new_resumer(request)
    first = stub.Generate(request)
    resumer.add_output(next(first))
    resumer.on_router_lost(now_s=0)
    outdated = next_request(request, resumer)

    latest = stub.Generate(next_request(request, resumer))
    next(latest)
    another_request = GenerateRequest(request_id="twice", text="Stop", resume={"attempt": 9})
    for refused in (outdated, another_request):
        assert stub.Generate(refused).code() == grpc.StatusCode.ALREADY_EXISTS
    assert agent.client.abort("twice")
    for call in (first, latest):
        assert list(call)[-1].finish_reason == FINISH_REASON_ABORT


def resumed_after_one_token(stub, **sampling):
    request = GenerateRequest(text="Go", sampling=RANDOM | sampling)
    resumer = new_resumer(request)
    resumer.add_output(next(iter(list(stub.Generate(request)))))
    resumer.on_router_lost(now_s=0)
    return next_request(request, resumer)


def test_a_reply_that_has_all_its_tokens_gets_only_its_finish(stub):
    request = resumed_after_one_token(stub)
    request.sampling.max_tokens = 1
    (last,) = stub.Generate(request)
    assert last.finish_reason == FINISH_REASON_LENGTH
    assert not last.token_ids and last.usage.completion_tokens == 1


def test_a_router_that_reads_the_tokens_as_another_text_refuses_to_go_on(stub):
    request = resumed_after_one_token(stub)
    request.resume.choices[0].output_chars += 1
    call = stub.Generate(request)
    assert call.code() == grpc.StatusCode.ABORTED and "another text" in call.details()


def test_made_up_tokens_that_pass_a_stop_string_or_break_the_grammar_are_refused(agent, stub):
    tokens = agent.http.post("/tokenize", json={"prompt": "1234"}).json()["tokens"]
    for sampling in ({"stop": ["23"]}, {"structured_output": {"regex": "[a-z]{9}"}}):
        request = resumed_after_one_token(stub, seed=1, **sampling)
        request.resume.choices[0].token_ids.extend(tokens)
        request.resume.choices[0].ClearField("output_chars")
        assert stub.Generate(request).code() == grpc.StatusCode.INVALID_ARGUMENT
