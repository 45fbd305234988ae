"""What the input processor makes of a request is exactly what a worker's engine gets."""

import asyncio

import pytest

from kvrelay.config.api import RouterApiOptions
from kvrelay.engine.request import Sampling
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend.input_processor import process_request
from kvrelay.services.worker.wire import decode_request
from support.frontend import check_request, served_model

EOS = 257


def at_the_worker(checked, choice_index=0):
    sent = checked.worker_request(choice_index).SerializeToString()
    return decode_request(generation_pb2.Request.FromString(sent))


def test_every_value_reaches_the_engine_unrounded():
    """None of these fractions fits a float32, and neither large integer fits an int32."""
    values = {
        "max_tokens": 9,
        "min_tokens": 2,
        "seed": -(2**62) - 1,
        "temperature": 0.7,
        "top_k": 2**40,
        "top_p": 0.9,
        "min_p": 0.1,
        "presence_penalty": -0.3,
        "frequency_penalty": 0.2,
        "repetition_penalty": 1.1,
        "logprobs": 0,
        "prompt_logprobs": 3,
    }
    lists = {"logit_bias": {7: 0.1, 3: -0.7}, "stop_token_ids": [5]}
    checked = check_request(served_model(), text="Go", sampling=values | lists)
    assert at_the_worker(checked).sampling == Sampling(
        **values, logit_bias=((3, -0.7), (7, 0.1)), stop_token_ids=frozenset({5, EOS})
    )


def test_the_models_defaults_fill_only_what_the_client_left_unset():
    model = served_model(temperature=0.6, top_k=20, top_p=0.95, max_new_tokens=30)
    checked = check_request(model, text="Go", sampling={"temperature": 0, "seed": 0})
    assert at_the_worker(checked).sampling == Sampling(
        max_tokens=30, temperature=0, top_k=20, top_p=0.95, stop_token_ids=frozenset({EOS})
    )


def test_choices_have_their_own_ids_and_consecutive_seeds():
    prompts = {"prompts": [{"text": "a"}, {"text": "bc"}]}
    checked = check_request(served_model(), prompts=prompts, sampling={"n": 2, "seed": 2**63 - 1})
    choices = [at_the_worker(checked, index) for index in range(checked.choice_count)]
    assert [len(choice.prompt) for choice in choices] == [1, 1, 2, 2]
    assert [choice.sampling.seed for choice in choices] == [2**63 - 1, -(2**63)] * 2
    assert len({choice.id for choice in choices}) == 4
    (parent_id,) = {choice.parent_id for choice in choices}
    assert parent_id


@pytest.mark.parametrize(
    ("tenant", "is_shared", "salt"), [("t", False, "t:s"), ("t", True, "s"), ("", False, "s")]
)
def test_a_tenant_gets_its_own_cache_salt_unless_the_cache_is_shared(tenant, is_shared, salt):
    request = inference_pb2.GenerateRequest(text="Go", cache_salt="s")
    options = RouterApiOptions(share_cache_across_keys=is_shared)
    checked = asyncio.run(process_request(request, served_model(), 64, options, tenant=tenant))
    assert at_the_worker(checked).cache_salt == salt
