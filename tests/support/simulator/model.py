"""The simulated model, and the errors that the checks raise."""

import math
import zlib
from functools import lru_cache

from kvrelay.graph.cache_specs import KvGroup

PAGE = 2  # with a vocabulary of 2, this makes requests share pages all the time
LONGEST = 16
PROMPT_CHUNK = 3
RANKS = {"tp1": 1, "tp2": 2}  # This is keyed by arithmetic.


class ForeignReadError(AssertionError):
    """A page has, or could get, a content other than its reader expects."""


class EarlyReuseError(ForeignReadError):
    """A page or a slot is given a new use while a copy can still touch it."""


class DroppedPageError(AssertionError):
    """A cache has a page that was there, or was computed from one, before the cache was dropped."""


class UnmarkedMixError(AssertionError):
    """KV that another arithmetic has shaped passes for a worker's own."""


class DelayedByReplayError(AssertionError):
    """A request waits for what a replay has."""


class StuckError(AssertionError):
    """Some request or transfer never ends."""


class LeakError(AssertionError):
    """A page or a cell is held, although nothing needs it."""


class OutOfReachError(LeakError):
    """A windowed page is held, although no sequence, step or transfer needs it."""


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) >> 7 & 1


def undisturbed(request):
    return list(_reply(request.prompt, request.sampling.max_tokens))


@lru_cache(256)
def _reply(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tuple(tokens[len(prompt) :])


def kind_of(group):
    if not isinstance(group, KvGroup):
        return "recurrent"
    return "windowed" if is_windowed(group) else "full"


def is_windowed(group):
    return isinstance(group, KvGroup) and group.history_tokens < math.inf
