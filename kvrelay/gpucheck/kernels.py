"""Every kernel against the reference."""

import functools

import torch

from kvrelay.errors import StartError
from kvrelay.gpucheck.cases import CASES, ELEMENTWISE_CASES
from kvrelay.gpucheck.fp8_codes import fp8_problems
from kvrelay.gpucheck.picks import pick_problems
from kvrelay.graph import ops
from kvrelay.kernels.cuda.all_reduce import sum_parts
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.opening import open_device
from kvrelay.kernels.cuda.probe import Probe
from kvrelay.preflight.environment.fatal_log import root_cause

_OFFLOADED_CASES = ("dense matmul", "mixed matmul", "mxfp4", "experts, stored differently")
_ALL_WEIGHTS_BYTES = 1 << 30
_RANKS = 8
_PART_SIZE = 3000
_MAX_LISTED_PROBLEMS = 12


class Comparisons:
    """Runs probes, and keeps what went wrong, so that one failure hides no other."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._count = 0
        self._worst_share = 0.0  # of its tolerance, among the errors

    def run(self, name: str, probe: Probe, device: Device, offload_bytes: int = 0) -> None:
        self._count += 1
        try:
            error = probe.error(device, offload_bytes=offload_bytes)
        except Exception as failure:
            self.problems.append(f"{name}: {root_cause(failure)}")
            return
        tolerance = probe.tolerance(device)
        self._worst_share = max(self._worst_share, error / tolerance)
        if error > tolerance:
            self.problems.append(f"{name}: off by {error:.2g}, and {tolerance:g} is allowed")

    def summary(self) -> str:
        """Returns a line for the report. Raises a StartError that lists the problems, if any."""
        if self.problems:
            heading = f"{len(self.problems)} problem(s) in {self._count} cases, beginning with:"
            raise StartError("\n".join([heading, *self.problems[:_MAX_LISTED_PROBLEMS]]))
        return (
            f"{self._count} cases agree with the reference, "
            f"the worst within {self._worst_share:.0%} of its tolerance"
        )


def check_attention(device: Device, *, small: bool) -> str:
    """Checks the layers that have a cache. Their cases are small on any device."""
    comparisons = Comparisons()
    for name, probe in CASES.items():
        if isinstance(probe.node, ops.Cached):
            comparisons.run(name, probe, device)
    comparisons.problems += fp8_problems(device)
    comparisons.problems += pick_problems(device)
    return comparisons.summary()


def check_matmuls(device: Device, *, small: bool) -> str:
    """Checks matmuls, experts and all other layers that work on each row alone."""
    comparisons = Comparisons()
    for name, probe in CASES.items():
        if not isinstance(probe.node, ops.Cached):
            comparisons.run(name, probe, device)
    for name in _OFFLOADED_CASES:
        comparisons.run(f"{name}, offloaded", CASES[name], device, _ALL_WEIGHTS_BYTES)
    # The tolerance of 16 bits is too wide to tell the two forms of GELU apart.
    float32_device = open_device("float32", None if small else device.index)
    for name, probe in ELEMENTWISE_CASES.items():
        comparisons.run(f"{name}, in float32", probe, float32_device)
    if not _sums_ranks_in_order(device):
        comparisons.problems.append("the sum of the ranks' parts: it has other bits than torch's")
    return comparisons.summary()


def _sums_ranks_in_order(device: Device) -> bool:
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(_RANKS, _PART_SIZE, generator=generator).to(device.dtype)
    expected = functools.reduce(torch.add, parts.float()).to(device.dtype)
    return torch.equal(sum_parts(device, parts.to(device.torch_device)).cpu(), expected)
