"""What stands in for a GPU and for a model. It imports nothing of kvrelay, so a peer can use it."""

import mmap
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

STEP_S = 0.013
FOLDER_VARIABLE = "PACE_FOLDER"  # The benchmark and the worker share the files in this folder.

Integers = npt.NDArray[np.integer]

_METER_FILE = "meter"
_SCRIPT_FILE = "script.npy"
_METER = struct.Struct("dqq")  # These are the time when the queued steps end, steps and tokens.
_SCRIPT_TOKENS = 1 << 15
_SURPRISE_RATE = 1 / 32
_SEQUENCE_STRIDE = 1009  # Each sequence reads the script from a place of its own.


class Reading(NamedTuple):
    """What a stream has done until some moment."""

    at_s: float
    busy_s: float
    tokens: int


class SimulatedStream:
    """A device's queue of steps. Its state is in a file, where another process can read it."""

    def __init__(self, folder: Path) -> None:
        with (folder / _METER_FILE).open("a+b") as file:
            file.truncate(_METER.size)
            self._meter = mmap.mmap(file.fileno(), _METER.size)

    def queue_step(self) -> None:
        """Adds a step, which begins at once or when the earlier ones have ended."""
        idle_from_s, steps, tokens = _METER.unpack(self._meter)
        begins_s = max(idle_from_s, time.monotonic())
        self._meter[:] = _METER.pack(begins_s + STEP_S, steps + 1, tokens)

    def count_tokens(self, count: int) -> None:
        idle_from_s, steps, tokens = _METER.unpack(self._meter)
        self._meter[:] = _METER.pack(idle_from_s, steps, tokens + count)

    def record_event(self) -> Callable[[], None]:
        """Returns a call that waits, without the GIL, for the steps that are queued by now."""
        idle_from_s, _, _ = _METER.unpack(self._meter)

        def wait() -> None:
            left_s = idle_from_s - time.monotonic()
            if left_s > 0:
                time.sleep(left_s)

        return wait

    def read(self) -> Reading:
        idle_from_s, steps, tokens = _METER.unpack(self._meter)
        now_s = time.monotonic()
        still_queued_s = max(0.0, idle_from_s - now_s)
        return Reading(now_s, steps * STEP_S - still_queued_s, tokens)


class Script:
    """The tokens that the model gives: a passage over and over, with a surprise now and then.

    So n-gram drafts are mostly right, and sometimes wrong.
    """

    def __init__(self, folder: Path) -> None:
        self._tokens = np.load(folder / _SCRIPT_FILE)

    @staticmethod
    def save(folder: Path, passage: list[int]) -> None:
        rng = np.random.default_rng(0)
        tokens = np.resize(passage, _SCRIPT_TOKENS)
        is_surprise = rng.random(_SCRIPT_TOKENS) < _SURPRISE_RATE
        tokens[is_surprise] = rng.choice(passage, is_surprise.sum())
        np.save(folder / _SCRIPT_FILE, tokens)

    def tokens_at(self, sequences: Integers, positions: Integers) -> Integers:
        places = sequences * _SEQUENCE_STRIDE + positions
        tokens: Integers = self._tokens.take(places, mode="wrap")
        return tokens


def allowed_token(wanted: int, mask: npt.NDArray[np.uint8]) -> int:
    """Returns `wanted` if the mask allows it, or else the first allowed token, or else -1.

    The mask has a bit for each token, from the lowest bit of each byte on. A vocabulary's first
    tokens are single characters, so JSON gets its punctuation and no runs of whitespace.
    """
    if mask.item(wanted // 8) >> (wanted % 8) & 1:
        return wanted
    first_byte = int(mask.astype(bool).argmax())
    bits = mask.item(first_byte)
    if not bits:
        return -1
    lowest_bit = (bits & -bits).bit_length() - 1
    return 8 * first_byte + lowest_bit
