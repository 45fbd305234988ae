"""Between the engine's plain data and the worker protocol."""

from typing import assert_never

from kvrelay.engine.cache import Slot
from kvrelay.engine.request import Finish, Output, Request, Sampling, Token
from kvrelay.kvtransfer import messages
from kvrelay.proto.v1 import inference_pb2, worker_pb2

_FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: inference_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}
_NOT_FINITE = "The model produced NaN or infinite logits. Its weights may be damaged."
_NO_ROOM = (
    "The decode worker has too few KV pages for this request, because it holds some in quarantine "
    "for a prefill worker that stopped answering."
)


def decode_request(request: worker_pb2.Request) -> Request:
    given = request.sampling
    sampling = Sampling(
        max_tokens=given.max_tokens,
        min_tokens=given.min_tokens,
        stop_token_ids=frozenset(given.stop_token_ids),
        seed=given.seed,
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        min_p=given.min_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty,
        logit_bias=tuple(given.logit_bias.items()),
        logprobs=given.logprobs if given.HasField("logprobs") else None,
    )
    return Request(request.id, tuple(request.prompt), sampling, request.cache_salt)


def encode_output(output: Output) -> worker_pb2.Output:
    if output.finish is Finish.NO_ROOM:
        return worker_pb2.Output(request_id=output.request_id, error=_NO_ROOM, may_pass=True)
    if output.token is None:
        return worker_pb2.Output(request_id=output.request_id, error=_NOT_FINITE)
    return worker_pb2.Output(
        request_id=output.request_id,
        token=_encode_token(output.token),
        finish_reason=_FINISH_REASONS[output.finish],
        cached_tokens=output.cached_tokens,
    )


def encode_to_receiver(message: messages.ToReceiver) -> worker_pb2.ToReceiver:
    encoded = worker_pb2.ToReceiver(request_id=message.request_id)
    match message:
        case messages.Reserve():
            encoded.reserve.SetInParent()
        case messages.Pushed():
            encoded.pushed_bytes = message.size_bytes
        case messages.Commit():
            encoded.commit.token.CopyFrom(_encode_token(message.token))
            encoded.commit.cached_tokens = message.cached_tokens
        case messages.Drained():
            encoded.drained.SetInParent()
        case messages.Failed():
            encoded.failed.SetInParent()
        case _:
            assert_never(message)
    return encoded


def decode_to_receiver(message: worker_pb2.ToReceiver) -> messages.ToReceiver:
    match kind := message.WhichOneof("kind"):
        case "reserve":
            return messages.Reserve(message.request_id)
        case "pushed_bytes":
            return messages.Pushed(message.request_id, message.pushed_bytes)
        case "commit":
            sent = message.commit.token
            top = tuple(zip(sent.top_ids, sent.top_logprobs, strict=True))
            token = Token(sent.id, sent.logprob, top)
            return messages.Commit(message.request_id, token, message.commit.cached_tokens)
        case "drained":
            return messages.Drained(message.request_id)
        case "failed":
            return messages.Failed(message.request_id)
    raise ValueError(f"unexpected handoff message: {kind}")


def encode_to_sender(message: messages.ToSender) -> worker_pb2.ToSender:
    if isinstance(message, messages.Abort):
        return worker_pb2.ToSender(request_id=message.request_id, abort=worker_pb2.Empty())
    grant = worker_pb2.Grant(
        groups=[slot.group for slot in message.slots],
        places=[slot.place for slot in message.slots],
        pages=[slot.page for slot in message.slots],
    )
    return worker_pb2.ToSender(request_id=message.request_id, grant=grant)


def decode_to_sender(message: worker_pb2.ToSender) -> messages.ToSender:
    if message.HasField("abort"):
        return messages.Abort(message.request_id)
    grant = message.grant
    return messages.Grant(
        message.request_id, tuple(map(Slot, grant.groups, grant.places, grant.pages))
    )


def _encode_token(token: Token) -> worker_pb2.Token:
    return worker_pb2.Token(
        id=token.id,
        logprob=token.logprob,
        top_ids=[token_id for token_id, _ in token.top],
        top_logprobs=[logprob for _, logprob in token.top],
    )
