"""vLLM's gRPC service, for gateways that already speak it.

It translates to and from kvrelay's own service, and needs the package smg-grpc-proto.
"""

import asyncio
import hashlib
import io
import json
import time
import zipfile
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from smg_grpc_proto import vllm_engine_pb2 as vllm_pb2
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.grpc.api import InferenceService
from kvrelay.services.router.grpc.statuses import errors_as_status

SERVICE: str = vllm_pb2.DESCRIPTOR.services_by_name["VllmEngine"].full_name
_REFUSED_FIELDS = {
    "kv_transfer_params": "the router chooses the workers",
    "kv_transfer_params_json": "the router chooses the workers",
    "mm_inputs": "only text is served",
    "extra_mm_inputs": "only text is served",
    "media_refs": "only text is served",
}
# These mean the same in both protocols. Where vLLM's field is not optional, 0 means "not set".
_SAME_SAMPLING_FIELDS = (
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty "
    "max_tokens min_tokens stop stop_token_ids ignore_eos n logprobs prompt_logprobs seed "
    "include_stop_str_in_output logit_bias"
).split()
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_ABORT: "abort",
}
_INTEGER_DEFAULTS = ("top_k", "max_new_tokens")  # Workers report every default as a float.
_CHUNK_BYTES = 1 << 20


def add_to_server(inference: InferenceService, server: grpc.aio.Server) -> None:
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(_VllmEngine(inference), server)


class _VllmEngine(vllm_engine_pb2_grpc.VllmEngineServicer):  # type: ignore[misc]
    def __init__(self, inference: InferenceService) -> None:
        self._inference = inference
        self._started_s = time.monotonic()
        self._last_request_timestamp = 0.0

    async def Generate(self, request: Any, context: Any) -> None:
        self._last_request_timestamp = time.time()
        # vLLM ends each choice with a message that holds its whole reply, even after streaming it.
        completes: dict[int, Any] = defaultdict(vllm_pb2.GenerateComplete)

        async def send(response: inference_pb2.GenerateResponse) -> None:
            fields = _common_fields(response)
            if request.stream:
                chunk = vllm_pb2.GenerateStreamChunk(token_ids=response.token_ids, **fields)
                await context.write(vllm_pb2.GenerateResponse(chunk=chunk))
            addition = vllm_pb2.GenerateComplete(output_ids=response.token_ids, **fields)
            completes[response.index].MergeFrom(addition)
            if response.finish_reason:
                complete = completes.pop(response.index)
                _set_finish(complete, response)
                await context.write(vllm_pb2.GenerateResponse(complete=complete))

        async with errors_as_status(context):
            await self._inference.generate(_translate_request(request), send, context)

    async def Abort(self, request: Any, context: Any) -> Any:
        for request_id in request.request_ids:
            self._inference.abort(request_id, context)
        return vllm_pb2.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        healthy = self._inference.is_serving
        return vllm_pb2.HealthCheckResponse(
            healthy=healthy, message="" if healthy else "No worker."
        )

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        async with errors_as_status(context):
            model = self._inference.model()
        info = model.info
        max_model_len = self._inference.max_model_len
        defaults = {
            name: int(value) if name in _INTEGER_DEFAULTS else value
            for name, value in model.sampling_defaults.items()
        }

        def token_id(name: str) -> int:
            return model.vocabulary.added_ids.get(model.files.special_tokens.get(name, ""), 0)

        return vllm_pb2.GetModelInfoResponse(
            model_path=info.name,
            served_model_name=info.name,
            tokenizer_path=info.name,
            is_generation=True,
            max_context_length=max_model_len,
            max_req_input_len=max_model_len - 1,
            vocab_size=info.vocab_size,
            model_type=info.model_type,
            eos_token_ids=info.eos_token_ids,
            pad_token_id=token_id("pad_token"),
            bos_token_id=token_id("bos_token"),
            default_sampling_params_json=json.dumps(defaults),
        )

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return vllm_pb2.GetServerInfoResponse(
            active_requests=self._inference.open_requests,
            last_receive_timestamp=self._last_request_timestamp,
            uptime_seconds=time.monotonic() - self._started_s,
            server_type="vllm-grpc",  # Gateways read this to learn the protocol.
            data_parallel_size=1,
        )

    async def GetTokenizer(self, request: Any, context: Any) -> AsyncIterator[Any]:
        async with errors_as_status(context):
            model = self._inference.model()
        data = await asyncio.to_thread(_tokenizer_archive, model.files, model.info)
        for start in range(0, len(data), _CHUNK_BYTES):
            is_last = start + _CHUNK_BYTES >= len(data)
            yield common_pb2.GetTokenizerChunk(
                data=data[start : start + _CHUNK_BYTES],
                sha256=hashlib.sha256(data).hexdigest() if is_last else "",
            )

    async def _unimplemented(self, request: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "kvrelay does not have this call.")

    # The generated methods raise, which would log a traceback each time that a gateway polls.
    Embed = FlushCache = StartProfile = StopProfile = GetLoads = SubscribeKvEvents = _unimplemented


def _translate_request(given: Any) -> inference_pb2.GenerateRequest:
    for field, value in given.ListFields():
        if value and field.name in _REFUSED_FIELDS:
            raise RequestError(f"{field.name} is not supported: {_REFUSED_FIELDS[field.name]}.")
    if given.data_parallel_rank:
        raise RequestError("data_parallel_rank must be 0: the router chooses the workers.")

    params = given.sampling_params
    present = {field.name: value for field, value in params.ListFields()}
    sampling = {name: present[name] for name in _SAME_SAMPLING_FIELDS if name in present}
    constraint_kind = params.WhichOneof("constraint")
    if constraint_kind == "structural_tag":
        raise RequestError("structural_tag is not supported.")
    if constraint_kind == "choice":
        sampling["structured_output"] = {"choice": {"choices": params.choice.choices}}
    elif constraint_kind:
        sampling["structured_output"] = {constraint_kind: present[constraint_kind]}

    request = inference_pb2.GenerateRequest(
        request_id=given.request_id,
        sampling=inference_pb2.SamplingParams(
            skip_special_tokens=params.skip_special_tokens, **sampling
        ),
        truncate_prompt_tokens=present.get("truncate_prompt_tokens"),
        few_messages=not given.stream,
    )
    if given.HasField("tokenized"):
        request.token_ids.ids.extend(given.tokenized.input_ids)
    elif given.HasField("text"):
        request.text = given.text
    return request


def _common_fields(response: inference_pb2.GenerateResponse) -> dict[str, Any]:
    """Returns the fields that vLLM has both in a streamed chunk and in the complete reply."""
    usage = response.usage
    return {
        "index": response.index,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_logprobs": _output_logprobs(response.logprobs),
        "input_logprobs": _input_logprobs(response.prompt_logprobs),
    }


def _set_finish(complete: Any, response: inference_pb2.GenerateResponse) -> None:
    complete.finish_reason = _FINISH_REASONS.get(response.finish_reason, "stop")
    if response.HasField("stop_string"):
        complete.matched_stop_str = response.stop_string
    elif response.HasField("stop_token_id"):
        complete.matched_token_id = response.stop_token_id


def _output_logprobs(entries: Sequence[inference_pb2.TokenLogprobs]) -> Any:
    if not entries:
        return None
    return vllm_pb2.OutputLogProbs(
        token_logprobs=[entry.sampled.logprob for entry in entries],
        token_ids=[entry.sampled.token_id for entry in entries],
        top_logprobs=[_top_logprobs(entry) for entry in entries],
    )


def _input_logprobs(entries: Sequence[inference_pb2.TokenLogprobs]) -> Any:
    if not entries:
        return None
    later_tokens = [{"value": entry.sampled.logprob} for entry in entries[1:]]
    return vllm_pb2.InputLogProbs(
        token_logprobs=[{}, *later_tokens],  # The prompt's first token has no logprob.
        token_ids=[entry.sampled.token_id for entry in entries],
        top_logprobs=[_top_logprobs(entry) for entry in entries],
    )


def _top_logprobs(entry: inference_pb2.TokenLogprobs) -> dict[str, Any]:
    return {
        "values": [top.logprob for top in entry.top],
        "token_ids": [top.token_id for top in entry.top],
    }


def _tokenizer_archive(files: generation_pb2.TextFiles, info: inference_pb2.ModelInfo) -> bytes:
    """Returns a zip file, from which a gateway that tokenizes for itself builds its tokenizer."""
    settings = {**files.special_tokens, "chat_template": files.chat_template}
    config = {"model_type": info.model_type, "eos_token_id": list(info.eos_token_ids)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("tokenizer.json", files.tokenizer_json)
        archive.writestr("tokenizer_config.json", json.dumps(settings))
        archive.writestr("config.json", json.dumps(config))
    return data.getvalue()
