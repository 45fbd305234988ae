"""Converts between the messages of generation.proto and the engine's requests and outputs."""

from dataclasses import replace
from functools import lru_cache

from kvrelay.engine.request import (
    Constraint,
    Finish,
    Holder,
    Output,
    Request,
    Sampling,
    Token,
    unpack_logit_bias,
)
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2

_FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: inference_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}
_NOT_FINITE = "The model produced NaN or infinite logits. Its weights may be damaged."
_NO_ROOM = (
    "The decode worker has too few KV pages for this request, because it holds some in quarantine "
    "for a worker that stopped answering."
)
_SHARED_STOP_SETS = 64


def decode_submit(command: worker_pb2.Submit) -> Request:
    """Returns a command's request, with where its KV may be found."""
    return replace(
        decode_request(command.request),
        holder=_decode_holder(command.holder),
        fallback_holder=_decode_holder(command.fallback_holder),
        replaces=command.replaces,
    )


def _decode_holder(message: worker_pb2.Holder) -> Holder | None:
    return Holder(message.id, message.address, message.tokens) if message.id else None


def decode_request(message: generation_pb2.Request) -> Request:
    """Returns the engine's form of a request, which the router has already checked."""
    constraint = None
    if message.HasField("constraint"):
        constraint = Constraint(
            grammar=message.constraint.grammar,
            allowed_bits=message.constraint.allowed_bits,
            bad_words=message.constraint.bad_words,
        )
    return Request(
        id=message.id,
        prompt=tuple(message.prompt),
        sampling=_decode_sampling(message.sampling, constraint),
        cache_salt=message.cache_salt,
        resumed=tuple(message.resumed),
        parent_id=message.parent_id,
        is_replay=message.is_replay,
    )


def _decode_sampling(
    message: generation_pb2.CheckedSampling, constraint: Constraint | None
) -> Sampling:
    return Sampling(
        max_tokens=message.max_tokens,
        min_tokens=message.min_tokens,
        stop_token_ids=_shared_set(tuple(message.stop_token_ids)),
        seed=message.seed,
        temperature=message.temperature,
        top_k=message.top_k,
        top_p=message.top_p,
        min_p=message.min_p,
        presence_penalty=message.presence_penalty,
        frequency_penalty=message.frequency_penalty,
        repetition_penalty=message.repetition_penalty,
        logit_bias=unpack_logit_bias(message.logit_bias),
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        prompt_logprobs=message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
        constraint=constraint,
    )


@lru_cache(_SHARED_STOP_SETS)
def _shared_set(token_ids: tuple[int, ...]) -> frozenset[int]:
    """Returns one object for all choices of a request, so a step pickles it only once."""
    return frozenset(token_ids)


def encode_output(output: Output) -> generation_pb2.Output:
    request_id = output.request_id
    if output.finish is Finish.NO_ROOM:
        return generation_pb2.Output(request_id=request_id, error=_NO_ROOM, is_transient=True)
    if output.token is None:
        return generation_pb2.Output(request_id=request_id, error=_NOT_FINITE, no_token=True)
    return generation_pb2.Output(
        request_id=request_id,
        token=encode_token(output.token),
        finish_reason=_FINISH_REASONS[output.finish],
        cached_tokens=output.cached_tokens,
    )


def encode_token(token: Token) -> generation_pb2.Token:
    return generation_pb2.Token(
        id=token.id,
        logprob=token.logprob,
        top_ids=[token_id for token_id, _ in token.top],
        top_logprobs=[logprob for _, logprob in token.top],
        prompt=map(encode_token, token.prompt),
        rank=token.rank,
    )


def decode_token(message: generation_pb2.Token) -> Token:
    return Token(
        id=message.id,
        logprob=message.logprob,
        top=tuple(zip(message.top_ids, message.top_logprobs, strict=True)),
        prompt=tuple(map(decode_token, message.prompt)),
        rank=message.rank,
    )
