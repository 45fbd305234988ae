"""Picks a token from one row of logits.

The choice is a function of the logits, the earlier tokens, the seed and the position. No state
is kept, so any worker can draw any token of any request.
"""

import math

import numpy as np
import numpy.typing as npt

from kvrelay.engine.batch import SamplingMetadata
from kvrelay.engine.request import Sampling, Token

Floats = npt.NDArray[np.floating]
_MASK_64 = (1 << 64) - 1
GREEDY_BELOW = 1e-5
_BIAS_ENTRY = np.dtype([("token", "<i4"), ("bias", "<f8")])


def sample(
    logits: Floats, draw: SamplingMetadata, allowed: npt.NDArray[np.bool_] | None = None
) -> Token | None:
    """Returns None if the logits are not numbers, or if no token is allowed. Logprobs are the
    model's own, unadjusted.
    """
    likeliest = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[likeliest]):
        return None
    sampling = draw.sampling
    scores = _adjust(logits, draw)
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
        if scores.max() == -np.inf:  # a finished grammar outranks min_tokens
            scores = np.where(allowed, logits, -np.inf)
        if scores.max() == -np.inf:
            return None
    if sampling.temperature < GREEDY_BELOW:
        token = likeliest if scores is logits else int(scores.argmax())
    else:
        cumulative = _weights(scores, sampling).cumsum()
        point = uniform(sampling.seed, draw.position) * cumulative[-1]
        token = int(cumulative.searchsorted(point, side="right"))
    return Token(token) if sampling.logprobs is None else score(logits, token, sampling.logprobs)


def score(logits: Floats, token: int, alternatives: int) -> Token | None:
    """A token with its logprob and the likeliest others, or None if the logits are not numbers."""
    if not np.isfinite(logits.max()):
        return None
    shifted = logits - logits.max()
    logprobs = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top = tuple((int(i), float(logprobs[i])) for i in _best(logprobs, alternatives))
    rank = 1 + int(np.count_nonzero(logprobs > logprobs[token]))
    return Token(token, float(logprobs[token]), top, rank=rank)


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else."""
    return (_mix(_mix(seed) + position) >> 12) / (1 << 52)


def bias_arrays(sampling: Sampling) -> tuple[npt.NDArray[np.intp], Floats]:
    """The biased tokens, and their biases."""
    entries = np.frombuffer(sampling.packed_logit_bias, _BIAS_ENTRY)
    return entries["token"].astype(np.intp), entries["bias"]


def stop_token_array(sampling: Sampling) -> npt.NDArray[np.intp]:
    return np.frombuffer(sampling.packed_stop_token_ids, "<i4").astype(np.intp)


def _mix(x: int) -> int:
    """One round of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK_64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return x ^ (x >> 31)


def _adjust(logits: Floats, draw: SamplingMetadata) -> Floats:
    sampling = draw.sampling
    too_early = draw.position - draw.prompt_length < sampling.min_tokens
    if not (too_early or sampling.logit_bias or sampling.penalizes):
        return logits
    scores = logits.astype(np.float64)
    if sampling.logit_bias:
        tokens, biases = bias_arrays(sampling)
        scores[tokens] += biases
    if sampling.penalizes:
        history = np.array(draw.history)
        seen, penalty = scores[history], sampling.repetition_penalty
        scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
        generated, counts = np.unique(history[draw.prompt_length :], return_counts=True)
        scores[generated] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    if too_early:
        scores[stop_token_array(sampling)] = -np.inf
    return scores


def _weights(scores: Floats, sampling: Sampling) -> Floats:
    """Unnormalized probabilities after min-p, top-k and top-p. Ties at a cut-off all stay."""
    weights: Floats = np.exp((scores - scores.max()).astype(np.float64) / sampling.temperature)
    floor = sampling.min_p  # the best token weighs 1
    if 0 < sampling.top_k < len(weights):
        floor = max(floor, float(np.partition(weights, -sampling.top_k)[-sampling.top_k]))
    if sampling.top_p < 1:
        kept = np.sort(weights[weights >= floor])[::-1]
        mass = kept.cumsum()
        floor = float(kept[mass.searchsorted(sampling.top_p * mass[-1])])
    return weights * (weights >= floor) if floor else weights


def _best(values: Floats, count: int) -> npt.NDArray[np.intp]:
    """The indices of the largest values, in order, and the lowest index first among equals."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]
