"""The parts of `make gpu-check`."""

import pkgutil
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Part:
    """A function that takes the GPU's index, or None for the interpreter, and raises to fail."""

    function: str  # It is named and not imported, so that a missing package fails only its part.
    arguments: dict = field(default_factory=dict)
    on_cpu: bool = True  # whether `--device cpu` runs it by default
    is_timed: bool = False  # A timed part runs alone, after the others.

    def run(self, gpu):
        pkgutil.resolve_name(self.function)(gpu, **self.arguments)


PARTS = {
    "kernels-bfloat16": Part("gpucheck.kernels:check_cases", {"dtype": "bfloat16"}, on_cpu=False),
    "kernels-float16": Part("gpucheck.kernels:check_cases", {"dtype": "float16"}),
    "kernels-float32": Part("gpucheck.kernels:check_cases", {"dtype": "float32"}, on_cpu=False),
    "shapes": Part("gpucheck.shapes:check_shapes"),
    "sampler": Part("gpucheck.sampler:check_sampler"),
    "graphs": Part("gpucheck.graphs:check_graphs"),
    "handoff": Part("gpucheck.handoff:check_handoff", {"force_staging": False}),
    "handoff-staged": Part("gpucheck.handoff:check_handoff", {"force_staging": True}, on_cpu=False),
    "speed": Part("benchmarks.gpu_speed:measure", is_timed=True),
}
