"""Starts the Triton back end: checks and tunes its kernels, loads it, and captures its graphs."""

import gc
import logging
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import triton

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import MAX_PROMPT_LOGPROB_ROWS
from kvrelay.kernels.backend import Program
from kvrelay.kernels.choice import check_interpreter_dtype
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import CudaDevice, Device, OutOfGpuMemoryError
from kvrelay.kernels.cuda.exactness import find_differences
from kvrelay.kernels.cuda.lone_layer import LoneLayer, StepSizes
from kvrelay.kernels.cuda.probe import forget_random_weights
from kvrelay.kernels.cuda.selfcheck import check_kernels, layer_kinds, probes_for, wrong_numbers
from kvrelay.kernels.cuda.tile_cache import TileCache, cache_folder, describe_setup
from kvrelay.kernels.cuda.tuning import tune_tiles

_PROBE_BYTES = 256 << 20  # an allowance, which only the out-of-memory message uses
# Larger steps take the same kernels as these, though experts may take a larger tile.
_MAX_TRIED_ROWS = 8192
_MAX_TRIED_SEQUENCES = 256

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuSettings:
    """What the Triton back end needs to know beyond a program's own settings."""

    gpu: int | None  # None stands for Triton's interpreter, on the CPU.
    max_sequences: int
    graphs: bool = True  # whether steps are replayed as CUDA graphs
    offload_bytes: int = 0
    on_tuning_progress: Callable[[float], None] = lambda fraction: None


def open_device(dtype: str, gpu: int | None) -> Device:
    if gpu is None:
        check_interpreter_dtype(dtype)
        return Device(dtype)
    try:
        return CudaDevice(dtype, gpu)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise StartError(f"torch {torch.__version__} cannot use GPU {gpu}: {cause}") from error


def open_triton(program: Program, settings: GpuSettings) -> TritonBackend:
    """The interpreter is too slow for the self-check, and so never says that it is exact."""
    device = open_device(program.settings.dtype, settings.gpu)
    on_gpu = settings.gpu is not None
    is_exact = False
    if on_gpu:
        sizes = StepSizes(
            max_rows=min(program.settings.max_tokens, _MAX_TRIED_ROWS),
            max_sequences=min(settings.max_sequences, _MAX_TRIED_SEQUENCES),
        )
        is_exact = check_and_tune(program, device, sizes, settings.on_tuning_progress)
        forget_random_weights()
        gc.collect()  # The probes' memory must not be freed in the middle of a capture.
    backend = TritonBackend(program, device, settings.max_sequences, settings.offload_bytes)
    backend.is_exact = is_exact
    if on_gpu:
        backend.warm_up()
    if settings.graphs:
        backend.capture_cuda_graphs()
    return backend


def check_and_tune(
    program: Program, device: Device, sizes: StepSizes, on_tuning_progress: Callable[[float], None]
) -> bool:
    """Tunes the device's tiles, and returns whether the layers are exact with them.

    Raises StartError if a kernel gives wrong numbers.
    """
    logger.info("Compiling this model's GPU kernels, and checking them against the reference")
    with _explaining_triton_errors():
        with device.room_for("the self-check's probes", _PROBE_BYTES):
            check_kernels(program, device)
        try:
            layers = _full_size_layers(program, device, sizes)
            cache = TileCache(cache_folder(), describe_setup(device))
            tune_tiles(device, layers, cache, on_tuning_progress)
            return _are_exact([*layers, *_short_window_layers(program, device, sizes)])
        except (OutOfGpuMemoryError, torch.OutOfMemoryError):
            # A model whose weights are offloaded may still fit.
            logger.warning(
                "This GPU has no room for one layer of each kind, so exactness is not checked, "
                "and this worker reports that it is not exact. Tiles may be left untuned."
            )
            return False


def _full_size_layers(program: Program, device: Device, sizes: StepSizes) -> list[LoneLayer]:
    sampled_rows = min(sizes.max_rows, sizes.max_sequences + MAX_PROMPT_LOGPROB_ROWS)
    layers = []
    for kind in layer_kinds(program):
        has_only_sampled_rows = program.graph.sampled.issuperset(kind.nodes)
        own_sizes = replace(sizes, max_rows=sampled_rows) if has_only_sampled_rows else sizes
        layers.append(LoneLayer(kind.probe, device, own_sizes, count=len(kind.nodes)))
    return layers


def _short_window_layers(program: Program, device: Device, sizes: StepSizes) -> list[LoneLayer]:
    """A real window or chunk may be longer than the prompt that is tried. A miniature's is not."""
    return [
        LoneLayer(probe, device, sizes)
        for probe in probes_for(program)
        if isinstance(probe.node, ops.Attention) and (probe.node.window or probe.node.chunk)
    ]


def _are_exact(layers: Sequence[LoneLayer]) -> bool:
    is_exact = True
    for layer in layers:
        differences = find_differences(layer)
        if not differences:
            continue
        worst = max(differences, key=lambda difference: difference.error)
        if worst.error > layer.probe.tolerance(layer.device):
            raise wrong_numbers(f"On this GPU, {worst}, which is more than rounding explains.")
        is_exact = False
        logger.warning(
            "This worker is not exact, so a reply may depend on its batch: %s (in %d case(s)). "
            "Please report that with the output of `kvrelay doctor --gpu`.",
            worst,
            len(differences),
        )
    return is_exact


@contextmanager
def _explaining_triton_errors() -> Iterator[None]:
    """The self-check makes the first launches, so a broken Triton shows there."""
    try:
        yield
    except (RuntimeError, subprocess.CalledProcessError, triton.TritonError) as error:
        raise StartError(
            f"Triton {triton.__version__} could not build or run a kernel: {error}\n"
            "It needs a C compiler and Python's headers at run time, and a driver that fits torch."
        ) from error
