"""vLLM's gRPC service, through the stubs that its gateways use."""

import hashlib
import io
import zipfile

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2


@pytest.fixture
def engine(scripted):
    with grpc.insecure_channel(scripted.grpc_address) as channel:
        yield vllm_engine_pb2_grpc.VllmEngineStub(channel)


def test_a_reply_equals_the_native_one_streamed_or_not(scripted, engine):
    options = {"temperature": 1, "seed": 3, "max_tokens": 9, "ignore_eos": True, "logprobs": 2}
    expected = scripted.generate([5, 6, 7], **options).ids
    request = {"tokenized": {"input_ids": [5, 6, 7]}}
    request["sampling_params"] = options | {"prompt_logprobs": 0}
    (whole,) = engine.Generate(pb.GenerateRequest(**request))
    *chunks, last = engine.Generate(pb.GenerateRequest(**request, stream=True))
    assert last == whole
    assert [token for part in chunks for token in part.chunk.token_ids] == expected
    done = whole.complete
    assert (done.output_ids, done.output_logprobs.token_ids) == (expected, expected)
    assert (done.finish_reason, done.prompt_tokens, done.completion_tokens) == ("length", 3, 9)
    prompt_logprobs = done.input_logprobs.token_logprobs
    assert [entry.HasField("value") for entry in prompt_logprobs] == [False, True, True]


def test_constraints_stops_and_n(engine):
    params = {"choice": {"choices": ["abc"]}, "stop": ["b"], "n": 2}
    responses = engine.Generate(pb.GenerateRequest(text="x", sampling_params=params))
    replies = [response.complete for response in responses]
    found = sorted((done.index, list(done.output_ids), done.matched_stop_str) for done in replies)
    assert found == [(0, [64, 65], "b"), (1, [64, 65], "b")]


def test_abort(engine):
    params = {"max_tokens": 4000, "ignore_eos": True}
    request = pb.GenerateRequest(request_id="v", text="x", sampling_params=params, stream=True)
    stream = engine.Generate(request)
    next(stream)
    assert engine.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 1
    engine.Abort(pb.AbortRequest(request_ids=["v", "unknown"]))
    assert list(stream)[-1].complete.finish_reason == "abort"


def test_a_gateway_can_learn_the_model(engine, scripted_folder):
    assert engine.HealthCheck(pb.HealthCheckRequest()).healthy
    info = engine.GetModelInfo(pb.GetModelInfoRequest())
    assert info.served_model_name == "m"
    assert info.max_context_length == 4096
    assert info.model_type == "llama"
    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    sent = zipfile.ZipFile(io.BytesIO(data)).read("tokenizer.json")
    assert sent == (scripted_folder / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    "fields",
    [{"kv_transfer_params": {"remote_port": 1}}, {"kv_transfer_params_json": '{"remote_port": 1}'}],
)
def test_a_client_cannot_name_a_worker(engine, fields):
    with pytest.raises(grpc.RpcError, match="the router chooses the workers"):
        list(engine.Generate(pb.GenerateRequest(text="x", **fields)))
