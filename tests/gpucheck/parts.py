"""The parts of `make gpu-check`."""

from dataclasses import replace

from kvrelay.gpucheck import parts
from kvrelay.gpucheck.parts import Part

_HANDOFF = Part("gpucheck.handoff:check_handoff", arguments={"force_staging": False})

PARTS = parts.PARTS | {
    "handoff": _HANDOFF,
    "handoff-staged": replace(_HANDOFF, arguments={"force_staging": True}, needs_gpu=True),
    # This takes the place of the package's part, and adds transformers to it.
    "speed": Part("benchmarks.gpu_speed:measure", is_timed=True),
}
