"""Each kind of layer alone: the same bits however a token is scheduled, and with every tile.

The reference is too slow for large steps, and the probes meet it only with their default tiles.
The equal bits here carry that comparison over to all other steps and tiles.
"""

from collections.abc import Sequence

from kvrelay.errors import StartError
from kvrelay.gpucheck.cases import CASES
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.exactness import find_differences
from kvrelay.kernels.cuda.lone_layer import LoneLayer, StepSizes
from kvrelay.kernels.cuda.tile_trials import find_kinds

FULL = StepSizes(max_rows=2048, max_sequences=64)
SMALL = StepSizes(max_rows=32, max_sequences=1, context_tokens=16, prompt_tokens=64)
_MAX_LISTED_PROBLEMS = 12


def check_layers(device: Device, *, small: bool, cases: Sequence[str]) -> str:
    """The interpreter takes only the first of the cases."""
    names = cases[:1] if small else cases
    sizes = SMALL if small else FULL
    problems = []
    tile_count = 0
    for name in names:
        layer = LoneLayer(CASES[name], device, sizes)
        problems += [f"{name}: {difference}" for difference in find_differences(layer)]
        for kind in find_kinds([layer]):
            tile_count += len(kind.candidates)
            for tile in kind.candidates[1:]:
                if problem := kind.problem_with(tile):
                    problems.append(f"{kind.name}, {tile}: {problem}")
    if problems:
        heading = f"{len(problems)} problem(s), beginning with:"
        raise StartError("\n".join([heading, *problems[:_MAX_LISTED_PROBLEMS]]))
    return f"{len(names)} layer(s) keep their bits in every schedule, and with {tile_count} tiles"
