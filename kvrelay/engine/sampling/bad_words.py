"""Token sequences that a reply may not complete, in a form whose size does not grow with them.

A bad word is stored as its last token, with the length and the hash of the tokens before that one.
The hash is a weighted sum from the last token backward, so one running sum gives the hashes of all
of a reply's endings.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import numpy.typing as npt

_RECORD = np.dtype([("hash", "<u8"), ("length", "<i4"), ("last", "<i4")])


def pack(sequences: Iterable[Sequence[int]]) -> bytes:
    """Returns a record for each sequence, from the shortest to the longest."""
    records = set()
    for *prefix, last_token in sequences:
        records.add((_ending_hashes(prefix)[-1], len(prefix), last_token))
    return np.sort(np.array(list(records), _RECORD), order="length").tobytes()


def banned_tokens(packed: bytes, history: Sequence[int], generated: int) -> npt.NDArray[np.int32]:
    """Returns the tokens that would complete a bad word within the last `generated` tokens."""
    records = np.frombuffer(packed, _RECORD)
    records = records[: records["length"].searchsorted(generated, side="right")]
    lengths = records["length"]
    longest = int(lengths[-1]) if len(lengths) else 0
    hashes = _ending_hashes(history[len(history) - longest :])
    banned: npt.NDArray[np.int32] = records["last"][hashes[lengths] == records["hash"]]
    return banned


def _ending_hashes(tokens: Sequence[int]) -> npt.NDArray[np.uint64]:
    """Returns an array whose entry n is the hash of the last n tokens."""
    count = len(tokens)
    terms = np.zeros(count + 1, np.uint64)
    terms[:0:-1] = tokens
    # The count is rounded up to a power of two, so that few lists of weights are cached.
    terms *= _weights(1 << count.bit_length())[: count + 1]
    return terms.cumsum()


@cache
def _weights(count: int) -> npt.NDArray[np.uint64]:
    """Returns random numbers that are the same in every process, and for every count."""
    return np.frombuffer(hashlib.shake_128(b"bad words").digest(8 * count), "<u8")
