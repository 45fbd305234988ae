"""Where a worker on a GPU differs from one on the CPU. Only the former imports torch here."""

import logging

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.runner.host import host_runner
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.sampling.masks import Masks
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.errors import StartError
from kvrelay.kernels.backend import Program
from kvrelay.kernels.choice import INTERPRETER, TRITON, open_backend, use_interpreter
from kvrelay.kvtransfer.nixl.registered_memory import RegisteredMemory, why_unregistrable
from kvrelay.preflight.memory.host import GIB, host_memory

logger = logging.getLogger(__name__)


def open_runner(
    kernels: str,
    program: Program,
    options: EngineOptions,
    masks: Masks | None = None,
    *,
    proposer: Proposer | None = None,
    gpu: int = 0,
) -> Runner:
    """Loads the weights into the back end of these kernels, and puts a runner around it."""
    if kernels not in (TRITON, INTERPRETER):
        return host_runner(open_backend(kernels, program), masks, proposer)
    if kernels == INTERPRETER:
        use_interpreter()
    from kvrelay.engine.runner.device import device_runner, warm_up_sampling
    from kvrelay.kernels.cuda.opening import GpuSettings, open_triton

    settings = GpuSettings(
        gpu if kernels == TRITON else None,
        options.max_num_seqs,
        graphs=not options.enforce_eager,
        offload_bytes=int(options.cpu_offload_gb * GIB),
    )
    backend = open_triton(program, settings)
    runner = device_runner(backend, masks, proposer)
    if kernels == TRITON:
        warm_up_sampling(runner, backend)
    return runner


def register_memory(name: str, runner: Runner, ranks: int, *, loopback: bool) -> RegisteredMemory:
    """Returns the memory to show to NIXL: the pools, or a mirror of them in host memory.

    It must be called on the thread that will register that memory.
    """
    if runner.pools[0].gpu is None:
        return RegisteredMemory(runner.pools)
    from kvrelay.kernels.cuda.backend import TritonBackend
    from kvrelay.kvtransfer.nixl.staging import Staging

    backend = runner.backend
    assert isinstance(backend, TritonBackend)
    backend.device.enter()
    cause = why_unregistrable(name, runner.pools, loopback=loopback)
    if not cause:
        return RegisteredMemory(runner.pools, before_write=lambda _: backend.device.enter())

    problem = f"UCX cannot register GPU memory ({cause}), so KV goes through pinned host memory"
    # All ranks may share this host, and each needs a mirror.
    size_bytes = ranks * sum(pool.page_bytes * pool.pages for pool in runner.pools)
    usable_bytes = host_memory().usable_bytes
    if size_bytes > usable_bytes:
        raise StartError(
            f"{problem}. That takes {size_bytes / GIB:.1f} GiB, and {usable_bytes / GIB:.1f} are "
            "usable. Lower --kv-cache-tokens, or let UCX_TLS include cuda_copy and cuda_ipc."
        )
    logger.warning("%s: %.1f GiB of it, and two more copies a page.", problem, size_bytes / GIB)
    staging = Staging(backend, runner.between_steps)
    return RegisteredMemory(staging.pools, staging.before_write, staging.after_commit)
