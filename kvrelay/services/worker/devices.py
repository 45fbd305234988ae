"""Where a worker on a GPU differs from one on the CPU. Only the former imports torch here."""

from collections.abc import Callable

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.runner.host import host_runner
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.sampling.masks import Masks
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.kernels.backend import Program
from kvrelay.kernels.choice import INTERPRETER, TRITON, open_backend, use_interpreter
from kvrelay.preflight.memory.host import GIB


def open_runner(
    kernels: str,
    program: Program,
    options: EngineOptions,
    masks: Masks | None = None,
    *,
    proposer: Proposer | None = None,
    gpu: int = 0,
    on_tuning_progress: Callable[[float], None] = lambda fraction: None,
) -> Runner:
    """Loads the weights into the back end of these kernels, and puts a runner around it."""
    if kernels not in (TRITON, INTERPRETER):
        return host_runner(open_backend(kernels, program), masks, proposer)
    if kernels == INTERPRETER:
        use_interpreter()
    from kvrelay.engine.runner.device import device_runner
    from kvrelay.kernels.cuda.opening import GpuSettings, open_triton

    settings = GpuSettings(
        gpu if kernels == TRITON else None,
        options.max_num_seqs,
        graphs=not options.enforce_eager,
        offload_bytes=int(options.cpu_offload_gb * GIB),
        on_tuning_progress=on_tuning_progress,
    )
    return device_runner(open_triton(program, settings), masks, proposer)
