"""The machine that a plan is for: this one, or one that --gpus names."""

import re
from dataclasses import dataclass, replace

from kvrelay.config.engine import EngineOptions
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.preflight.memory.host import GIB, DiskRoom, HostMemory, gib, host_memory

# The driver reports 79.6 GiB for a GPU that is sold as 80GB.
_ADVERTISED_GB_BYTES = 79.6 / 80 * GIB
_GIB_BY_GPU_NAME = {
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
_COUNT_AND_GPU = re.compile(r"(?:(?P<count>[1-9]\d{0,3})[X*])?-?(?P<gpu>.+)", re.ASCII)
_GPU_SIZE = re.compile(r"(?:\w+-)*?(?P<size>[1-9]\d{0,3}(?:\.\d+)?)(?P<unit>GB?|GIB)", re.ASCII)


@dataclass(frozen=True)
class Hardware:
    """A machine's GPUs and host memory. With no GPUs, the model runs on the CPU."""

    gpus: int = 0  # how many
    gpu_bytes: int = 0  # of the smallest
    gpu_name: str = ""
    host: HostMemory | None = None  # unknown on another machine
    disk: DiskRoom | None = None  # unknown there too, and without --kv-disk-cache

    def __str__(self) -> str:
        if not self.gpus:
            return f"the CPU, where {self.host}"
        return f"{self.gpus} x {self.gpu_name} ({gib(self.gpu_bytes)})"

    def with_gpus(self, count: int) -> "Hardware":
        """Changes the number of GPUs. More mean another machine, whose host is unknown."""
        if count <= self.gpus:
            return replace(self, gpus=count)
        return replace(self, gpus=count, host=None, disk=None)


def named_gpus(text: str) -> Hardware:
    """Parses a value of --gpus, such as 8x141GB, 4xH100, 2xA100-40GB, 1x22.5GiB or L4."""
    normalized = text.upper().replace("\N{MULTIPLICATION SIGN}", "X")
    normalized = re.sub(r"[\s_]|NVIDIA", "", normalized)
    if match := _COUNT_AND_GPU.fullmatch(normalized):
        count = int(match["count"] or 1)
        gpu = match["gpu"]
        if known_gib := _GIB_BY_GPU_NAME.get(gpu.replace("-", "")):
            return Hardware(count, int(known_gib * GIB), gpu)
        if sized := _GPU_SIZE.fullmatch(gpu):
            unit_bytes = GIB if sized["unit"] == "GIB" else _ADVERTISED_GB_BYTES
            gpu_bytes = int(float(sized["size"]) * unit_bytes)
            return Hardware(count, gpu_bytes, gpu.replace("GIB", "GiB"))
    known = ", ".join(_GIB_BY_GPU_NAME)
    raise ValueError(f"{text!r} is not like 8x141GB or 4xH100. GPUs known by name: {known}")


def this_machine(options: EngineOptions) -> Hardware:
    """Returns this machine's hardware, without its GPUs if the options do not use them."""
    # That imports native libraries, and this module is read before those have been probed.
    from kvrelay.preflight.memory.disk import disk_room

    gpus = visible_gpus() if options.on_gpu else None
    disk = disk_room(options.kv_disk_cache) if options.kv_disk_cache else None
    if not gpus:
        return Hardware(host=host_memory(), disk=disk)
    smallest = min(gpus, key=lambda gpu: gpu.total_bytes)
    return Hardware(len(gpus), smallest.total_bytes, smallest.name, host_memory(), disk)
