"""Answers the Tokenize and Detokenize calls, which need no worker."""

from functools import partial

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits, text_queues
from kvrelay.services.router.frontend.conversation import Conversation
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.prompts import TextEncoder

_BYTES_PER_TOKEN_ID = 8  # An id takes this much memory, however short it was in the message.


async def tokenize(
    request: inference_pb2.TokenizeRequest,
    model: ServedModel,
    max_model_len: int,
    options: RouterApiOptions,
) -> inference_pb2.TokenizeResponse:
    work = partial(_tokenize, request, model, guard_controls=not options.allow_control_tokens)
    response = await text_queues.run_or_refuse(work, request.ByteSize())
    response.max_model_len = max_model_len
    return response


async def detokenize(
    request: inference_pb2.DetokenizeRequest, model: ServedModel
) -> inference_pb2.DetokenizeResponse:
    size_bytes = _BYTES_PER_TOKEN_ID * len(request.token_ids)
    return await text_queues.run_or_refuse(partial(_detokenize, request, model), size_bytes)


def _tokenize(
    request: inference_pb2.TokenizeRequest, model: ServedModel, *, guard_controls: bool
) -> inference_pb2.TokenizeResponse:
    if request.HasField("chat"):
        text = Conversation(request.chat, model, guard_controls=guard_controls).text
    else:
        text = request.text
    limits.check_size("prompt", len(text), limits.TOKENIZE_CHARS, "characters")

    max_tokens = limits.TOKENIZE_SPELLINGS if request.return_spellings else limits.TOKENIZE_TOKENS
    response = inference_pb2.TokenizeResponse()
    for token_ids in TextEncoder(request, model, guard_controls=guard_controls).windows(text):
        if len(response.token_ids) + len(token_ids) > max_tokens:
            condition = " with their spellings" if request.return_spellings else ""
            raise RequestError(
                f"The text has more than {max_tokens} tokens, which is the limit{condition}. "
                "Send it in parts.",
                "prompt",
            )
        response.token_ids.extend(token_ids)
        if request.return_spellings:
            response.spellings.extend(map(model.vocabulary.spelling, token_ids))
    return response


def _detokenize(
    request: inference_pb2.DetokenizeRequest, model: ServedModel
) -> inference_pb2.DetokenizeResponse:
    token_ids = request.token_ids
    limits.check_size("tokens", len(token_ids), limits.DETOKENIZE_TOKENS)
    limits.check_token_ids("tokens", token_ids, model.info.vocab_size)
    text_bytes = model.vocabulary.text_bytes(token_ids)
    limits.check_size("tokens", text_bytes, limits.DETOKENIZE_BYTES, "bytes of text")
    return inference_pb2.DetokenizeResponse(text=model.vocabulary.decode_long(list(token_ids)))
