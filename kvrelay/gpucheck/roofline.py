"""What this card can do at best, measured with torch's own copy and matmul."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvrelay.kernels.cuda.device import Device

_LAUNCHES = 20


@dataclass(frozen=True)
class Roofline:
    bytes_per_s: float  # of a copy, counting the bytes read and the bytes written
    flop_per_s: float

    def __str__(self) -> str:
        return (
            f"copy {self.bytes_per_s / 1e9:,.0f} GB/s, matmul {self.flop_per_s / 1e12:.3g} TFLOP/s"
        )


def measure_roofline(device: Device, side: int, repeats: int) -> Roofline:
    """`side` is that of the square matrices. The copy is eight times as large as one of them."""
    left, right, out = (device.empty(side, side).normal_() for _ in range(3))
    source = device.zeros(8 * left.nbytes, dtype=torch.uint8)
    target = torch.zeros_like(source)

    def seconds_each(launch: Callable[[], object]) -> float:
        launches_s = median_seconds(device, lambda: [launch() for _ in range(_LAUNCHES)], repeats)
        return launches_s / _LAUNCHES

    return Roofline(
        bytes_per_s=2 * source.nbytes / seconds_each(lambda: target.copy_(source)),
        flop_per_s=2 * side**3 / seconds_each(lambda: torch.mm(left, right, out=out)),
    )


def median_seconds(device: Device, work: Callable[[], object], repeats: int) -> float:
    """Times `work` to its end on the device, after one run that is not counted."""
    times_s = []
    for _ in range(repeats + 1):
        device.synchronize()
        started_s = time.perf_counter()
        work()
        device.synchronize()
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s[1:])
