"""The simulated model, and the errors that the checks raise."""

import math
import zlib

from kvrelay.graph.cache_specs import KvGroup

PAGE = 2  # with a vocabulary of 2, this makes requests share pages all the time
LONGEST = 16
PROMPT_CHUNK = 3


class ForeignReadError(AssertionError):
    pass


class OutOfReachError(AssertionError):
    """A windowed page is held, although no sequence, step or transfer needs it."""


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) >> 7 & 1


def undisturbed(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt) :]


def is_windowed(group):
    return isinstance(group, KvGroup) and group.history_tokens < math.inf
