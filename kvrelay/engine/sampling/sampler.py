"""Picks tokens from logits on the host.

A token is a function of the logits, the earlier tokens, the seed and the position. No state is
kept, so any worker can sample any token of any request.
"""

import math

import numpy as np
import numpy.typing as npt

from kvrelay.engine.request import Sampling, Token
from kvrelay.engine.sampling.metadata import SamplingMetadata

Floats = npt.NDArray[np.floating]
Mask = npt.NDArray[np.bool_]  # It is True for each token that may be sampled.
GREEDY_BELOW = 1e-5  # A lower temperature means greedy decoding.
_MASK_64 = (1 << 64) - 1
_BIAS_ENTRY = np.dtype([("token", "<i4"), ("bias", "<f8")])


def sample(logits: Floats, metadata: SamplingMetadata, allowed: Mask | None = None) -> Token | None:
    """Returns the next token, or None if the logits are not finite or no token is allowed.

    The logprobs are the model's own, before any penalty, bias or temperature.
    """
    likeliest = int(logits.argmax())  # If there is a NaN, argmax finds that.
    if not math.isfinite(logits[likeliest]):
        return None
    sampling = metadata.sampling
    scores = _apply_penalties(logits, metadata)
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
        if scores.max() == -np.inf:
            # A finished grammar allows only EOS, and that outranks min_tokens.
            scores = np.where(allowed, logits, -np.inf)
        if scores.max() == -np.inf:
            return None

    if sampling.temperature < GREEDY_BELOW:
        token = likeliest if scores is logits else int(scores.argmax())
    else:
        cumulative = _token_weights(scores, sampling).cumsum()
        point = uniform(sampling.seed, metadata.position) * cumulative[-1]
        token = int(cumulative.searchsorted(point, side="right"))

    if sampling.logprobs is None:
        return Token(token)
    return with_logprobs(logits, token, sampling.logprobs)


def with_logprobs(logits: Floats, token: int, num_top_logprobs: int) -> Token | None:
    """Returns a token with its logprob and the top ones, or None if the logits are not finite."""
    if not np.isfinite(logits.max()):
        return None
    shifted = logits - logits.max()
    # Audits compare these bits between hosts, on which a float32 exponential may round differently.
    log_sum = np.float32(np.log(np.exp(shifted, dtype=np.float64).sum()))
    logprobs = shifted - log_sum
    top_ids = _top_indices(logprobs, num_top_logprobs)
    top = tuple((int(top_id), float(logprobs[top_id])) for top_id in top_ids)
    rank = 1 + int(np.count_nonzero(logprobs > logprobs[token]))
    return Token(token, float(logprobs[token]), top, rank=rank)


def uniform(seed: int, position: int) -> float:
    """Returns a random number in [0, 1) that depends on nothing but its arguments."""
    bits = _split_mix_64(_split_mix_64(seed) + position)
    return (bits >> 12) / (1 << 52)


def bias_arrays(sampling: Sampling) -> tuple[npt.NDArray[np.intp], Floats]:
    """Returns the biased tokens, and their biases."""
    entries = np.frombuffer(sampling.packed_logit_bias, _BIAS_ENTRY)
    return entries["token"].astype(np.intp), entries["bias"]


def stop_token_array(sampling: Sampling) -> npt.NDArray[np.intp]:
    return np.frombuffer(sampling.packed_stop_token_ids, "<i4").astype(np.intp)


def _split_mix_64(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) & _MASK_64
    state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return state ^ (state >> 31)


def _apply_penalties(logits: Floats, metadata: SamplingMetadata) -> Floats:
    """Applies logit bias, penalties and min_tokens. Without any, returns `logits` itself."""
    sampling = metadata.sampling
    if not (metadata.must_not_stop or sampling.logit_bias or sampling.has_penalties):
        return logits
    scores = logits.astype(np.float64)
    if sampling.logit_bias:
        tokens, biases = bias_arrays(sampling)
        scores[tokens] += biases
    if sampling.has_penalties:
        # The repetition penalty covers the prompt too. The other two cover only the reply.
        history = np.array(metadata.history)
        seen = scores[history]
        penalty = sampling.repetition_penalty
        scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
        generated, counts = np.unique(history[metadata.prompt_length :], return_counts=True)
        scores[generated] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    if metadata.must_not_stop:
        scores[stop_token_array(sampling)] = -np.inf
    return scores


def _token_weights(scores: Floats, sampling: Sampling) -> Floats:
    """Returns unnormalized probabilities after min-p, top-k and top-p. Ties at a cut-off stay."""
    weights: Floats = np.exp((scores - scores.max()).astype(np.float64) / sampling.temperature)
    cutoff = sampling.min_p  # The best token weighs 1, so min-p is a weight too.
    if 0 < sampling.top_k < len(weights):
        kth_weight = np.partition(weights, -sampling.top_k)[-sampling.top_k]
        cutoff = max(cutoff, float(kth_weight))
    if sampling.top_p < 1:
        descending = np.sort(weights[weights >= cutoff])[::-1]
        mass = descending.cumsum()
        cutoff = float(descending[mass.searchsorted(sampling.top_p * mass[-1])])
    return weights * (weights >= cutoff) if cutoff else weights


def _top_indices(values: Floats, count: int) -> npt.NDArray[np.intp]:
    """Returns the indices of the largest values, in order. Among equals, the lowest is first."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]
