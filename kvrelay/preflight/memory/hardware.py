"""The machine that a plan is for: this one, or one that --gpus names."""

import argparse
import re
from dataclasses import dataclass, replace

from kvrelay.config.engine import EngineOptions
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.preflight.memory.host import GIB, HostMemory, gib, host_memory

_TRADE_GB_BYTES = 79.6 / 80 * GIB  # what a driver finds of each GB on the box
_NAMED_GIB = {
    "A10": 22.4,
    "A10G": 22.4,
    "L4": 22.4,
    "RTX3090": 23.6,
    "RTX4090": 23.6,
    "RTX5090": 31.4,
    "L40S": 44.9,
    "A6000": 47.5,
    "A100": 79.6,
    "H100": 79.6,
    "H20": 95.5,
    "GH200": 95.5,
    "RTXPRO6000": 95.5,
    "H200": 140.3,
    "B200": 179.0,
}


@dataclass(frozen=True)
class Hardware:
    """With no GPUs, the model runs on the CPU."""

    gpus: int = 0
    gpu_bytes: int = 0  # of the smallest
    gpu_name: str = ""
    host: HostMemory | None = None  # unknown on another machine

    def __str__(self) -> str:
        if not self.gpus:
            return f"the CPU, where {self.host}"
        return f"{self.gpus} x {self.gpu_name} ({gib(self.gpu_bytes)})"

    def with_gpus(self, count: int) -> "Hardware":
        """More cards mean another machine."""
        return replace(self, gpus=count, host=self.host if count <= self.gpus else None)


def named_gpus(text: str) -> Hardware:
    """Reads 8x141GB, 4xH100, 2xA100-40GB, 1x22.5GiB or L4."""
    spelled = re.sub(r"[\s_]|NVIDIA", "", text.upper().replace("\N{MULTIPLICATION SIGN}", "X"))
    found = re.fullmatch(r"(?:([1-9]\d{0,3})[X*])?-?(.+)", spelled, re.ASCII)
    count, gpu = (int(found[1] or 1), found[2]) if found else (0, "")
    size = re.fullmatch(r"(?:\w+-)*?([1-9]\d{0,3}(?:\.\d+)?)(GB?|GIB)", gpu, re.ASCII)
    if gpu.replace("-", "") in _NAMED_GIB:
        return Hardware(count, int(_NAMED_GIB[gpu.replace("-", "")] * GIB), gpu)
    if size:
        unit_bytes = GIB if size[2] == "GIB" else _TRADE_GB_BYTES
        return Hardware(count, int(float(size[1]) * unit_bytes), gpu.replace("GIB", "GiB"))
    raise argparse.ArgumentTypeError(
        f"{text!r} is not like 8x141GB or 4xH100. Cards known by name: {', '.join(_NAMED_GIB)}"
    )


def this_machine(options: EngineOptions) -> Hardware:
    if not options.on_gpu or not (gpus := visible_gpus()):
        return Hardware(host=host_memory())
    smallest = min(gpus, key=lambda gpu: gpu.total_bytes)
    return Hardware(len(gpus), smallest.total_bytes, smallest.name, host_memory())
