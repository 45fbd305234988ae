"""vLLM's gRPC service, for gateways that already speak it. Needs the package smg-grpc-proto."""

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
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.grpc.api import InferenceService
from kvrelay.services.router.grpc.statuses import errors_as_status

SERVICE: str = pb.DESCRIPTOR.services_by_name["VllmEngine"].full_name
_REFUSED = {
    "kv_transfer_params": "the router chooses the workers",
    "kv_transfer_params_json": "the router chooses the workers",
    "mm_inputs": "only text is served",
    "extra_mm_inputs": "only text is served",
    "media_refs": "only text is served",
}
# These have no presence, so 0 stands for "not set".
_COPIED = (
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty "
    "max_tokens min_tokens stop stop_token_ids ignore_eos n logprobs prompt_logprobs seed "
    "include_stop_str_in_output logit_bias"
).split()
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_ABORT: "abort",
}
_CHUNK_BYTES = 1 << 20


def add_to_server(inference: InferenceService, server: grpc.aio.Server) -> None:
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(_VllmEngine(inference), server)


class _VllmEngine(vllm_engine_pb2_grpc.VllmEngineServicer):  # type: ignore[misc]
    def __init__(self, inference: InferenceService) -> None:
        self._inference = inference
        self._started_s, self._last_request_s = time.monotonic(), 0.0

    async def Generate(self, request: Any, context: Any) -> None:
        self._last_request_s = time.time()
        wholes: dict[int, Any] = defaultdict(pb.GenerateComplete)

        async def send(piece: inference_pb2.GenerateResponse) -> None:
            whole, usage = wholes[piece.index], piece.usage
            counts = {
                "index": piece.index,
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "cached_tokens": usage.cached_tokens,
                "output_logprobs": _logprobs(piece.logprobs, of_prompt=False),
                "input_logprobs": _logprobs(piece.prompt_logprobs, of_prompt=True),
            }
            if request.stream:
                chunk = pb.GenerateStreamChunk(token_ids=piece.token_ids, **counts)
                await context.write(pb.GenerateResponse(chunk=chunk))
            whole.MergeFrom(pb.GenerateComplete(output_ids=piece.token_ids, **counts))
            if piece.finish_reason:
                whole.finish_reason = _FINISH_REASONS.get(piece.finish_reason, "stop")
                if piece.HasField("stop_string"):
                    whole.matched_stop_str = piece.stop_string
                elif piece.HasField("stop_token_id"):
                    whole.matched_token_id = piece.stop_token_id
                await context.write(pb.GenerateResponse(complete=wholes.pop(piece.index)))

        async with errors_as_status(context):
            await self._inference.generate(_translate(request), send, context)

    async def Abort(self, request: Any, context: Any) -> Any:
        for request_id in request.request_ids:
            self._inference.abort(request_id, context)
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        healthy = self._inference.serving
        return pb.HealthCheckResponse(healthy=healthy, message="" if healthy else "No worker.")

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        async with errors_as_status(context):
            model, limit = self._inference.served()
        info, defaults = model.info, model.sampling_defaults

        def token_id(name: str) -> int:
            return model.vocabulary.added_ids.get(model.files.special_tokens.get(name, ""), 0)

        whole = {"top_k", "max_new_tokens"}
        return pb.GetModelInfoResponse(
            model_path=info.name,
            served_model_name=info.name,
            tokenizer_path=info.name,
            is_generation=True,
            max_context_length=limit,
            max_req_input_len=limit - 1,
            vocab_size=info.vocab_size,
            model_type=info.model_type,
            eos_token_ids=info.eos_token_ids,
            pad_token_id=token_id("pad_token"),
            bos_token_id=token_id("bos_token"),
            default_sampling_params_json=json.dumps(
                {name: int(value) if name in whole else value for name, value in defaults.items()}
            ),
        )

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return pb.GetServerInfoResponse(
            active_requests=self._inference.open_requests,
            last_receive_timestamp=self._last_request_s,
            uptime_seconds=time.monotonic() - self._started_s,
            server_type="vllm-grpc",  # the protocol, which is what gateways ask this for
            data_parallel_size=1,
        )

    async def GetTokenizer(self, request: Any, context: Any) -> AsyncIterator[Any]:
        async with errors_as_status(context):
            model, _ = self._inference.served()
        data = await asyncio.to_thread(_archive, model.files, model.info)
        for start in range(0, len(data), _CHUNK_BYTES):
            last = start + _CHUNK_BYTES >= len(data)
            yield common_pb2.GetTokenizerChunk(
                data=data[start : start + _CHUNK_BYTES],
                sha256=hashlib.sha256(data).hexdigest() if last else "",
            )

    async def _unimplemented(self, request: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "kvrelay does not have this call.")

    # The generated stand-ins raise, which would log a traceback at each of a gateway's polls.
    Embed = FlushCache = StartProfile = StopProfile = GetLoads = SubscribeKvEvents = _unimplemented


def _translate(given: Any) -> inference_pb2.GenerateRequest:
    for field, value in given.ListFields():
        if value and field.name in _REFUSED:
            raise RequestError(f"{field.name} is not supported: {_REFUSED[field.name]}.")
    if given.data_parallel_rank:
        raise RequestError("data_parallel_rank must be 0: the router chooses the workers.")
    params = given.sampling_params
    present = {field.name: value for field, value in params.ListFields()}
    sampling = {name: present[name] for name in _COPIED if name in present}
    match kind := params.WhichOneof("constraint"):
        case "structural_tag":
            raise RequestError("structural_tag is not supported.")
        case "choice":
            sampling["structured_output"] = {kind: {"choices": params.choice.choices}}
        case str():
            sampling["structured_output"] = {kind: present[kind]}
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


def _logprobs(entries: Sequence[inference_pb2.TokenLogprobs], *, of_prompt: bool) -> Any:
    if not entries:
        return None
    values: list[Any] = [entry.sampled.logprob for entry in entries]
    if of_prompt:
        values = [{}, *({"value": value} for value in values[1:])]
    return (pb.InputLogProbs if of_prompt else pb.OutputLogProbs)(
        token_logprobs=values,
        token_ids=[entry.sampled.token_id for entry in entries],
        top_logprobs=[
            {"values": [x.logprob for x in e.top], "token_ids": [x.token_id for x in e.top]}
            for e in entries
        ],
    )


def _archive(files: generation_pb2.TextFiles, info: inference_pb2.ModelInfo) -> bytes:
    """The files from which a gateway that tokenizes for itself builds its tokenizer."""
    settings = {**files.special_tokens, "chat_template": files.chat_template}
    config = {"model_type": info.model_type, "eos_token_id": list(info.eos_token_ids)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("tokenizer.json", files.tokenizer_json)
        archive.writestr("tokenizer_config.json", json.dumps(settings))
        archive.writestr("config.json", json.dumps(config))
    return data.getvalue()
