"""The indexer's search for the best positions, against a stable sort.

The probes have a small top_k, for which one warp searches. A model's takes many warps.
"""

import numpy as np
import numpy.typing as npt
import torch

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.index_picks import pick_best

_TOP_K = 2048
_POSITIONS = 20_000
_LARGEST_GRADE = 2**31 - 1


def pick_problems(device: Device, top_k: int = _TOP_K, positions: int = _POSITIONS) -> list[str]:
    """Returns a line for each kind of grades whose picks are wrong."""
    grades_by_kind = _grades_by_kind(top_k, positions)
    rows = len(grades_by_kind)
    grades = np.stack(list(grades_by_kind.values())).astype(np.int32)
    picks = device.zeros(rows, top_k, dtype=torch.int32)
    pick_best(
        device,
        picks,
        grades=device.constant(grades),
        candidates=device.empty(rows, positions, dtype=torch.int32),
        positions=device.constant(np.full(rows, positions - 1, np.int32)),
        listed_rows=device.constant(np.array([(row, 1) for row in range(rows)], np.int32)),
        listed=range(rows),
    )
    expected = np.sort(np.argsort(-grades, kind="stable")[:, :top_k])
    is_wrong = (picks.cpu().numpy()[:, :positions] != expected).any(1)
    return [
        f"the indexer's picks among {kind} scores: they are not those of a stable sort"
        for kind, wrong in zip(grades_by_kind, is_wrong, strict=True)
        if wrong
    ]


def _grades_by_kind(top_k: int, positions: int) -> dict[str, npt.NDArray[np.integer]]:
    rng = np.random.default_rng(positions)
    position = np.arange(positions)
    # These fill fewer than top_k of the kernel's lanes, which makes its floor useless.
    is_periodic_peak = position % (1 << top_k.bit_length()) < top_k // 3
    return {
        "random": rng.integers(-_LARGEST_GRADE, _LARGEST_GRADE, positions),
        "negative": rng.integers(-_LARGEST_GRADE, 0, positions),
        "often equal": rng.integers(-2, 3, positions),
        "equal": np.zeros_like(position),
        "extreme": rng.choice([-_LARGEST_GRADE, _LARGEST_GRADE], positions, p=[0.97, 0.03]),
        "rising": position,
        "periodic": np.where(is_periodic_peak, rng.integers(1000, size=positions), -5),
    }
