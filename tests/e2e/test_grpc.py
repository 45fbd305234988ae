"""kvrelay's own gRPC service, with the real model."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvrelay.proto.v1 import inference_pb2, inference_pb2_grpc
from support.processes import REAL_MODEL


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.grpc_address) as channel:
        yield channel


def test_health_reflection_and_model_info(served, channel):
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "kvrelay.v1.Inference" in database.get_services()
    assert database.FindFileContainingSymbol("kvrelay.v1.GenerateRequest").package == "kvrelay.v1"
    info = served.client.model_info()
    assert (info.name, info.vocab_size, info.eos_token_ids) == (REAL_MODEL, 49152, [2])


def test_an_oversized_message_is_refused_before_it_is_parsed(served):
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        served.generate("a" * (21 << 20))


def test_a_forced_call_does_not_drop_a_structured_output(served):
    chat = {"tools": [{"name": "f"}], "tool_name": "f"}
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*forces a call"):
        served.generate([{"role": "user"}], chat=chat, structured_output={"regex": "a"})


def test_abort_closes_the_stream_and_frees_the_id(served):
    stream = served.stream("Count: 1", request_id="mine", max_tokens=5000)
    assert next(stream).request_id == "mine"
    with pytest.raises(grpc.RpcError, match="ALREADY_EXISTS"):
        served.generate("Twin", request_id="mine")
    assert served.client.abort("mine")
    *_, last = stream
    assert last.finish_reason == inference_pb2.FINISH_REASON_ABORT
    assert not served.client.abort("mine")
    served.settle()


def test_eos_ends_a_reply_unless_it_is_ignored_or_too_early(served):
    def ids(**options):
        return served.generate("Hi", logit_bias={2: 100}, max_tokens=6, **options).ids

    assert ids(ignore_eos=True) == [2] * 6
    assert ids(ignore_eos=False) == [2]
    assert ids(ignore_eos=False, min_tokens=3).index(2) == 3


def test_stop_tokens_and_special_tokens_show_only_when_asked_for(served):
    def text(token, **options):
        return served.generate("Hi", logit_bias={token: 100}, max_tokens=1, **options).text

    assert text(30) == "."
    assert text(30, stop_token_ids=[30]) == ""
    assert text(30, stop_token_ids=[30], include_stop_str_in_output=True) == "."
    assert text(30, stop=".", include_stop_str_in_output=True) == "."
    assert (text(2), text(2, skip_special_tokens=False)) == ("", "<|im_end|>")


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({}, "INVALID_ARGUMENT", "no prompt"),
        ({"text": "x", "model": "other" * 9999}, "NOT_FOUND", "does not exist"),
        ({"token_ids": {"ids": [1] * 9000}}, "INVALID_ARGUMENT", "9000 tokens"),
        ({"text": "x", "sampling": {"stop_token_ids": [1] * 2000}}, "INVALID_ARGUMENT", "size"),
        ({"text": "x", "sampling": {"top_p": 2}}, "INVALID_ARGUMENT", "top_p"),
    ],
)
def test_a_bad_request_gets_the_matching_status(channel, fields, code, cause):
    stub = inference_pb2_grpc.InferenceStub(channel)
    with pytest.raises(grpc.RpcError) as failure:
        list(stub.Generate(inference_pb2.GenerateRequest(**fields)))
    assert failure.value.code().name == code
    assert cause in failure.value.details()
