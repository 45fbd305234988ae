"""Checks a request's sampling parameters, and fills in the model's defaults."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from kvrelay.config.api import SAMPLING_RANGES
from kvrelay.engine.request import pack_logit_bias
from kvrelay.engine.sampling import bad_words
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.limits import check_range, check_size, check_token_ids
from kvrelay.services.router.frontend.model import ServedModel

_HasModelDefault = Literal["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]

_MAX_BIAS = 100


def check_sampling(
    params: inference_pb2.SamplingParams, model: ServedModel, max_logprobs: int
) -> generation_pb2.CheckedSampling:
    """Returns the parameters for workers, except max_tokens, which depends on the prompt."""

    def given_or_default(name: _HasModelDefault, *, neutral: float) -> float:
        given: float = getattr(params, name)
        return given if params.HasField(name) else model.sampling_defaults.get(name, neutral)

    sampling = generation_pb2.CheckedSampling(
        min_tokens=params.min_tokens,
        seed=params.seed if params.HasField("seed") else secrets.randbits(63),
        temperature=given_or_default("temperature", neutral=1.0),
        top_k=int(given_or_default("top_k", neutral=0)),
        top_p=given_or_default("top_p", neutral=1.0),
        min_p=given_or_default("min_p", neutral=0.0),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=given_or_default("repetition_penalty", neutral=1.0),
    )
    for name, (low, high) in SAMPLING_RANGES.items():
        check_range(name, getattr(sampling, name), low, high)
    if params.HasField("logprobs"):
        check_range("logprobs", params.logprobs, 0, max_logprobs)
        sampling.logprobs = params.logprobs
    if params.HasField("prompt_logprobs"):
        check_range("prompt_logprobs", params.prompt_logprobs, 0, max_logprobs)
        sampling.prompt_logprobs = params.prompt_logprobs
    if sampling.top_k < -1:
        raise RequestError(
            f"top_k must be positive, or 0 or -1 for no limit; got {sampling.top_k}.", "top_k"
        )
    _check_lists(params, model.info.vocab_size)
    sampling.logit_bias = pack_logit_bias(sorted(params.logit_bias.items()))
    sampling.stop_token_ids.extend(_stop_token_ids(params, model))
    return sampling


def _check_lists(params: inference_pb2.SamplingParams, vocab_size: int) -> None:
    check_size("logit_bias", len(params.logit_bias), limits.TOKEN_LIST)
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    check_size("stop_token_ids", len(params.stop_token_ids), limits.TOKEN_LIST)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    for bias in params.logit_bias.values():
        check_range("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS, "Each value of logit_bias")
    check_range("stop", len(params.stop), 0, limits.STOPS, "The number of stop strings")
    for stop in params.stop:
        check_range("stop", len(stop), 1, limits.STOP_CHARS, "The length of a stop string")


def _stop_token_ids(params: inference_pb2.SamplingParams, model: ServedModel) -> list[int]:
    stop_ids = set(params.stop_token_ids)
    if not params.ignore_eos:
        stop_ids.update(model.info.eos_token_ids)
    if params.min_tokens and len(stop_ids) >= model.info.vocab_size:
        raise RequestError(
            "min_tokens cannot be met, because every token is in stop_token_ids.", "min_tokens"
        )
    return sorted(stop_ids)


def check_constraint(
    params: inference_pb2.SamplingParams, model: ServedModel, *, has_grammar: bool
) -> generation_pb2.Constraint | None:
    """Returns the constraint without its grammar, which is added once it has been probed."""
    if not (has_grammar or params.allowed_token_ids or params.bad_words):
        return None
    if has_grammar and params.allowed_token_ids:
        raise RequestError(
            "allowed_token_ids cannot be combined with structured output or a forced tool call.",
            "allowed_token_ids",
        )
    return generation_pb2.Constraint(
        allowed_bits=_allowed_bits(params.allowed_token_ids, model),
        bad_words=bad_words.pack(_tokenize_bad_words(params.bad_words, model)),
    )


def _allowed_bits(token_ids: Sequence[int], model: ServedModel) -> bytes:
    check_size("allowed_token_ids", len(token_ids), limits.ALLOWED_TOKENS)
    check_token_ids("allowed_token_ids", token_ids, model.info.vocab_size)
    allowed = np.zeros(max(token_ids, default=-1) + 1, np.bool_)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").tobytes()


def _tokenize_bad_words(words: Sequence[str], model: ServedModel) -> Iterator[list[int]]:
    """Yields each word's tokens twice, because a space before a word changes them."""
    check_size("bad_words", len(words), limits.BAD_WORDS)
    for word in map(str.lstrip, words):
        check_range("bad_words", len(word), 1, limits.STOP_CHARS, "The length of a bad word")
        for spelling in (word, f" {word}"):
            token_ids = model.vocabulary.encode(spelling, add_special_tokens=False)
            check_token_ids("bad_words", token_ids, model.info.vocab_size)
            if token_ids:
                yield token_ids
