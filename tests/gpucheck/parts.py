"""The parts of `make gpu-check`."""

from dataclasses import replace

from kvrelay.gpucheck import parts
from kvrelay.gpucheck.parts import Part

_HANDOFF = Part("gpucheck.handoff:check_handoff", arguments={"force_staging": False})

PARTS = parts.PARTS | {
    "graphs": Part("kvrelay.gpucheck.engine:check_graphs", "float32"),
    "handoff": _HANDOFF,
    "handoff-staged": replace(_HANDOFF, arguments={"force_staging": True}, needs_gpu=True),
    "speed": Part("benchmarks.gpu_speed:measure", is_timed=True),
}
