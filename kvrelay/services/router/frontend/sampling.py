"""Checks a request's sampling fields, and fills in the model's defaults."""

import secrets
from collections.abc import Iterator, Sequence

import numpy as np

from kvrelay.engine.request import pack_logit_bias
from kvrelay.engine.sampling import bad_words
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.limits import check_range, check_size, check_token_ids
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.text.ranges import SAMPLING_RANGES

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_MAX_BIAS = 100
_NOT_FOR_WORKERS = ("n", "allowed_token_ids", "bad_words", "structured_output")


def complete_sampling(
    given: inference_pb2.SamplingParams, model: ServedModel, max_logprobs: int
) -> inference_pb2.SamplingParams:
    """All but max_tokens, which depends on the prompt."""
    sampling = inference_pb2.SamplingParams(seed=secrets.randbits(63))
    for name, neutral in _NEUTRAL.items():
        setattr(sampling, name, type(neutral)(model.sampling_defaults.get(name, neutral)))
    sampling.MergeFrom(given)
    sampling.DiscardUnknownFields()  # nothing unchecked may reach a session that others share
    for name in _NOT_FOR_WORKERS:
        sampling.ClearField(name)  # type: ignore[arg-type]

    for name, (low, high) in SAMPLING_RANGES.items():
        check_range(name, getattr(sampling, name), low, high)
    for name in ("logprobs", "prompt_logprobs"):
        check_range(name, getattr(sampling, name), 0, max_logprobs)
    if sampling.top_k < -1:
        raise RequestError(
            f"top_k must be positive, or 0 or -1 for no limit; got {given.top_k}.", "top_k"
        )
    for name in ("logit_bias", "stop_token_ids"):
        check_size(name, len(getattr(sampling, name)), limits.TOKEN_LIST)
        check_token_ids(name, getattr(sampling, name), model.info.vocab_size)
    for bias in sampling.logit_bias.values():
        check_range("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS, "Each value of logit_bias")
    check_range("stop", len(sampling.stop), 0, limits.STOPS, "The number of stop strings")
    for stop in sampling.stop:
        check_range("stop", len(stop), 1, limits.STOP_CHARS, "The length of a stop string")

    stop_ids = {*sampling.stop_token_ids, *(() if given.ignore_eos else model.info.eos_token_ids)}
    if sampling.min_tokens and len(stop_ids) >= model.info.vocab_size:
        raise RequestError(
            "min_tokens cannot be met, because every token is in stop_token_ids.", "min_tokens"
        )
    sampling.stop_token_ids[:] = sorted(stop_ids)
    sampling.ClearField("stop")  # the router looks for those
    return sampling


def common_request(sampling: inference_pb2.SamplingParams) -> generation_pb2.Request:
    """What all of a request's choices have in common, with the logit bias in its packed form."""
    request = generation_pb2.Request(
        sampling=sampling, logit_bias=pack_logit_bias(sorted(sampling.logit_bias.items()))
    )
    request.sampling.ClearField("logit_bias")
    # A copy, because a message keeps the memory of the fields that were cleared.
    return generation_pb2.Request.FromString(request.SerializeToString())


def constrain(
    given: inference_pb2.SamplingParams, model: ServedModel, *, has_grammar: bool
) -> generation_pb2.Constraint | None:
    """All but the grammar, which has yet to be tried."""
    if not (has_grammar or given.allowed_token_ids or given.bad_words):
        return None
    if has_grammar and given.allowed_token_ids:
        raise RequestError(
            "allowed_token_ids cannot be combined with structured output or a forced tool call.",
            "allowed_token_ids",
        )
    return generation_pb2.Constraint(
        allowed_bits=_allowed_bits(given.allowed_token_ids, model),
        bad_words=bad_words.pack(_bad_sequences(given.bad_words, model)),
    )


def _allowed_bits(ids: Sequence[int], model: ServedModel) -> bytes:
    check_size("allowed_token_ids", len(ids), limits.ALLOWED_TOKENS)
    check_token_ids("allowed_token_ids", ids, model.info.vocab_size)
    allowed = np.zeros(max(ids, default=-1) + 1, np.bool_)
    allowed[list(ids)] = True
    return np.packbits(allowed).tobytes()


def _bad_sequences(words: Sequence[str], model: ServedModel) -> Iterator[list[int]]:
    check_size("bad_words", len(words), limits.BAD_WORDS)
    for word in map(str.lstrip, words):
        check_range("bad_words", len(word), 1, limits.STOP_CHARS, "The length of a bad word")
        for spelling in (word, f" {word}"):
            ids = model.vocabulary.encode(spelling, add_special_tokens=False)
            check_token_ids("bad_words", ids, model.info.vocab_size)
            if ids:
                yield ids
