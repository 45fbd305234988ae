"""Token sequences that a reply may not complete, in a form whose size does not grow with them.

Each is its last token, and the length and hash of the tokens before that. The hash is a weighted
sum from the last token backward, so one running sum gives the hashes of all of a reply's endings.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import numpy.typing as npt

_RECORD = np.dtype([("hash", "<u8"), ("length", "<i4"), ("last", "<i4")])


def pack(sequences: Iterable[Sequence[int]]) -> bytes:
    """The records, from the shortest sequence to the longest."""
    records = {(_ending_hashes(ids[:-1])[-1], len(ids) - 1, ids[-1]) for ids in sequences}
    return np.sort(np.array(list(records), _RECORD), order="length").tobytes()


def banned_tokens(packed: bytes, history: Sequence[int], generated: int) -> npt.NDArray[np.int32]:
    """Those that would complete a sequence within the last `generated` tokens of the history."""
    records = np.frombuffer(packed, _RECORD)
    records = records[: records["length"].searchsorted(generated, side="right")]
    lengths = records["length"]
    longest = int(lengths[-1]) if len(lengths) else 0
    hashes = _ending_hashes(history[len(history) - longest :])
    banned: npt.NDArray[np.int32] = records["last"][hashes[lengths] == records["hash"]]
    return banned


def _ending_hashes(tokens: Sequence[int]) -> npt.NDArray[np.uint64]:
    """Entry n is the hash of the last n tokens."""
    count = len(tokens)
    terms = np.zeros(count + 1, np.uint64)
    terms[:0:-1] = tokens
    terms *= _weights(1 << count.bit_length())[: count + 1]
    return terms.cumsum()


@cache
def _weights(count: int) -> npt.NDArray[np.uint64]:
    """Random numbers that are the same in every process. A longer list begins with a shorter."""
    return np.frombuffer(hashlib.shake_128(b"bad words").digest(8 * count), "<u8")
