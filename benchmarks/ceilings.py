"""Measures the machine's bandwidth and peak FLOP/s, by building and running ceilings.c."""

import os
import platform
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kvrelay.errors import StartError
from kvrelay.launch.host import physical_cores


@dataclass(frozen=True)
class Ceilings:
    """The two roofs of the roofline model, for all cores together."""

    bytes_per_s: float
    flops_per_s: float
    instruction: str  # the one that reached `flops_per_s`

    def __str__(self) -> str:
        rates = f"{self.bytes_per_s / 1e9:.1f} GB/s and {self.flops_per_s / 1e9:.0f} GFLOP/s"
        return f"{rates} ({self.instruction})"

    def raised_to(self, other: "Ceilings") -> "Ceilings":
        """Returns the higher of each rate."""
        return Ceilings(
            bytes_per_s=max(self.bytes_per_s, other.bytes_per_s),
            flops_per_s=max(self.flops_per_s, other.flops_per_s),
            instruction=self.instruction,
        )


def measure_ceilings(march: str = "native") -> Ceilings:
    """Returns the best of a dozen attempts, on every core that this process may use."""
    source = Path(__file__).with_suffix(".c")
    compiler = os.environ.get("CC", "cc")
    one_cpu_per_core = [str(core[0]) for core in physical_cores()]
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/ceilings"
        flags = ["-O2", f"-march={march}", "-ffp-contract=fast", "-pthread"]
        _output([compiler, *flags, str(source), "-o", program])
        printed = _output([program, *one_cpu_per_core])
    bytes_per_s, flops_per_s, instruction = printed.strip().split(maxsplit=2)
    return Ceilings(float(bytes_per_s), float(flops_per_s), instruction)


def describe_machine() -> str:
    model_line = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = model_line[1] if model_line else platform.machine()
    return f"{len(physical_cores())} cores of {processor}"


def _output(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        details = getattr(error, "stderr", "") or error
        raise StartError(f"The ceilings could not be measured: {details}") from None
