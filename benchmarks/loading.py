"""Times the host's part of loading one rank of Kimi-K2 INT4 onto a GPU, with no GPU.

It writes one layer of the model at its real width, with some of its experts, and loads a rank of
it. The device is torch's meta device: the host makes every read into its buffers and every call to
torch, and no copy or kernel runs. Pinning memory and waiting for a device are not measured.

The plain read is one thread that reads as many bytes as the rank keeps, in long runs, into buffers
as large as the loader's. A rank's columns are strided in the file, so no plain read could fetch
just them. This baseline reads them as if they were contiguous. The time to read all that they
span, with the other ranks' bytes in between, is given beside it.
"""

import argparse
import json
import math
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import command
from kvrelay.graph import ops
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.experts import Experts
from kvrelay.kernels.cuda.file_reader import BUFFER_BYTES, BUFFERS
from kvrelay.kernels.cuda.linear import Linear
from kvrelay.kernels.cuda.weights import DeviceWeights
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.loader.tensors import Tensor, read_tensors
from kvrelay.models.registry import Model, describe_model
from kvrelay.models.shard import Shard
from support.shapes import save_shape

MODEL = "kimi-k2-thinking-int4"
RANK = Shard(rank=3, size=8)
_VOCABULARY = 16_384  # a tenth of the model's
_CODES_PER_WORD = 8
_GROUP = 32
_ITEM_BYTES = {"BF16": 2, "I32": 4}
_LARGE_WRITE_BYTES = 8 << 20
_DTYPE = "bfloat16"


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


class Run(NamedTuple):
    """Consecutive bytes of the checkpoint's file."""

    start: int
    size_bytes: int


class Times(NamedTuple):
    wall_s: float
    cpu_s: float  # of all threads


def stored_tensors(weight: ops.Weight) -> list[StoredTensor]:
    """Returns the tensors that the published checkpoint has for a weight."""
    if ".experts." not in weight.name:
        return [StoredTensor(weight.name, "BF16", weight.stored_shape)]
    outputs, inputs = weight.stored_shape
    return [
        StoredTensor(f"{weight.name}_packed", "I32", (outputs, inputs // _CODES_PER_WORD)),
        StoredTensor(f"{weight.name}_scale", "BF16", (outputs, inputs // _GROUP)),
        StoredTensor(f"{weight.name}_shape", "I32", (2,)),
    ]


def write_checkpoint(folder: Path, write_bytes: int | None) -> None:
    """Writes weights for the folder's config, this many bytes at once. None leaves a hole."""
    header = {}
    data_bytes = 0
    for weight in describe_model(folder).graph.tensors:
        for tensor in stored_tensors(weight):
            offsets = [data_bytes, data_bytes + tensor.size_bytes]
            header[tensor.name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": offsets,
            }
            data_bytes += tensor.size_bytes
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb", buffering=0) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file_bytes = file.tell() + data_bytes
        if write_bytes:
            noise = np.random.default_rng(0).bytes(write_bytes)
            while file.tell() < file_bytes:
                file.write(noise[file.tell() % write_bytes :])
        file.truncate(file_bytes)
        os.fsync(file.fileno())


def kept_bytes(weight: ops.Weight, tensor_bytes: int) -> int:
    """Returns how much of one of a weight's tensors the rank keeps."""
    return tensor_bytes * math.prod(weight.shape) // math.prod(weight.stored_shape)


def runs_of(weights: Iterable[ops.Weight], tensors: dict[str, Tensor], *, gaps: bool) -> list[Run]:
    """Returns what a plain read takes. With `gaps`, it takes all that strided columns span."""
    runs = []
    for weight in weights:
        first_row = weight.rows[0].start if weight.rows else 0
        for stored in stored_tensors(weight):
            if len(stored.shape) == 2:
                start = (
                    tensors[stored.name].offset + first_row * stored.size_bytes // stored.shape[0]
                )
                is_whole = gaps and weight.columns is not None
                size_bytes = (
                    stored.size_bytes if is_whole else kept_bytes(weight, stored.size_bytes)
                )
                runs.append(Run(start, size_bytes))
    return runs


def read_plainly(path: Path, runs: Sequence[Run], buffer: memoryview) -> None:
    filled = 0
    with path.open("rb", buffering=0) as file:
        for start, size_bytes in runs:
            end = start + size_bytes
            while start < end:
                count = os.preadv(file.fileno(), [buffer[filled : filled + end - start]], start)
                start += count
                filled = (filled + count) % len(buffer)


class DeviceWork(TorchDispatchMode):
    """Counts the copies and kernels that a GPU would be given, and the bytes of their tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches = 0
        self.touched_bytes = 0
        self.uploaded_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        launches_nothing = func.is_view or name in ("empty", "_unsafe_view")
        if not launches_nothing and isinstance(result, torch.Tensor) and result.is_meta:
            # These two do not read their first argument.
            read = args[1:] if name in ("copy_", "new_full") else args
            inputs = [leaf for leaf in tree_leaves(read) if isinstance(leaf, torch.Tensor)]
            self.launches += 1
            self.touched_bytes += result.nbytes + sum(
                each.nbytes for each in inputs if each.is_meta
            )
            self.uploaded_bytes += sum(each.nbytes for each in inputs if not each.is_meta)
        return result


class Part(NamedTuple):
    """Some of a model's matrices, and how the back end's layers load them."""

    name: str
    weights: Callable[[Model], list[ops.Weight]]
    load: Callable[[Model, DeviceWeights], None]


def _expert_weights(model: Model) -> list[ops.Weight]:
    layers = [node for node in model.graph.nodes if isinstance(node, ops.Experts)]
    return [matrix for node in layers for matrix in node.matrices]


def _load_experts(model: Model, loader: DeviceWeights) -> None:
    for node in model.graph.nodes:
        if isinstance(node, ops.Experts):
            Experts(node, loader)


def _other_weights(model: Model) -> list[ops.Weight]:
    weights = []
    for node in model.graph.nodes:
        if isinstance(node, ops.Embed | ops.Linear | ops.SwiGlu):
            weights += node.weights
    return weights


def _load_others(model: Model, loader: DeviceWeights) -> None:
    for node in model.graph.nodes:
        if isinstance(node, ops.Embed):
            loader.embedding(node.table)
        elif isinstance(node, ops.Linear):
            Linear(node.projections, loader)
        elif isinstance(node, ops.SwiGlu):
            Linear((node.gate, node.up), loader)


PARTS = (
    Part("INT4 experts", _expert_weights, _load_experts),
    Part("bfloat16 matrices", _other_weights, _load_others),
)


class MetaDevice(Device):
    """Gives out the same host buffers to every loader, as torch's cache of pinned memory does."""

    def __init__(self) -> None:
        super().__init__(_DTYPE, torch_device="meta")
        # They come from NumPy, like the buffer of the plain read, so both have the same page size.
        self._buffers = list(torch.from_numpy(np.ones((BUFFERS, BUFFER_BYTES), np.uint8)))

    def pinned(self, host: torch.Tensor) -> torch.Tensor:
        if host.nbytes != BUFFER_BYTES:
            return host
        self._buffers.append(self._buffers.pop(0))
        return self._buffers[-1]


def open_loader(model: Model, source: WeightLoader, device: Device) -> DeviceWeights:
    settings = Settings(_DTYPE, _DTYPE, pages=(1,), max_positions=1, max_tokens=1, threads=1)
    return DeviceWeights(Program(model.graph, model.layout, source, settings), device)


class Stopwatch:
    """Times several repeats of some named jobs on one file."""

    def __init__(self, path: Path, *, cold: bool) -> None:
        self._path = path
        self._cold = cold
        self._times: dict[str, list[Times]] = {}

    @contextmanager
    def timing(self, job: str) -> Iterator[None]:
        if self._cold:
            with self._path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = Times(time.perf_counter(), time.process_time())
        yield
        times = Times(time.perf_counter() - began.wall_s, time.process_time() - began.cpu_s)
        self._times.setdefault(job, []).append(times)

    def median(self, job: str) -> Times:
        return Times(*map(statistics.median, zip(*self._times[job], strict=True)))


def measure_part(
    part: Part, model: Model, whole: Model, args: argparse.Namespace, watch: Stopwatch
) -> dict[str, Times]:
    """Prints one part's figures. Returns each job's estimated times for a rank of `whole`."""
    path = model.folder / "model.safetensors"
    tensors = read_tensors(model.folder)
    own_runs = runs_of(part.weights(model), tensors, gaps=False)
    spanned_runs = runs_of(part.weights(model), tensors, gaps=True)
    own_bytes = sum(run.size_bytes for run in own_runs)
    spanned_bytes = sum(run.size_bytes for run in spanned_runs)
    buffer = np.ones(BUFFERS * BUFFER_BYTES, np.uint8).data
    device = MetaDevice()

    with DeviceWork() as work:  # This also warms torch up.
        part.load(model, open_loader(model, open_weights(model), device))
    jobs = ["plain read", "plain read with gaps", "loading"]
    if args.row_chunks:
        jobs.append("loading by row chunks")
    for _ in range(args.repeats):
        with watch.timing("plain read"):
            read_plainly(path, own_runs, buffer)
        with watch.timing("plain read with gaps"):
            read_plainly(path, spanned_runs, buffer)
        source = open_weights(model)
        with watch.timing("loading"):
            part.load(model, open_loader(model, source, device))
        if args.row_chunks:
            source = open_weights(model)
            source.packed = lambda weight: None  # type: ignore[method-assign]
            with watch.timing("loading by row chunks"):
                part.load(model, open_loader(model, source, device))

    print(f"{part.name}: {own_bytes / 1e6:.0f} MB kept, which span {spanned_bytes / 1e6:.0f} MB")
    times = {job: watch.median(job) for job in jobs}
    _print_times(times)
    print(
        f"  {work.launches} launches, or {work.launches / own_bytes * 1e9:.0f} a GB. For each byte "
        f"kept, {work.uploaded_bytes / own_bytes:.2f} are uploaded and "
        f"{work.touched_bytes / own_bytes:.1f} are touched on the device."
    )
    scale = _parameters(part.weights(whole)) / _parameters(part.weights(model))
    return {job: Times(wall_s * scale, cpu_s * scale) for job, (wall_s, cpu_s) in times.items()}


def _parameters(weights: Iterable[ops.Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _print_times(times: dict[str, Times]) -> None:
    plain = times["plain read"]
    for job, (wall_s, cpu_s) in times.items():
        print(
            f"  {job:<24}{wall_s:9.3f} s, {wall_s / plain.wall_s:6.2f} times the plain read;"
            f"{cpu_s:9.3f} s of CPU, {cpu_s / plain.cpu_s:6.2f} times"
        )


def measure_rest_of_start(model: Model, whole: Model, args: argparse.Namespace) -> None:
    """Times the other steps that grow with a model. Only the digest reads more than headers."""
    watch = Stopwatch(model.folder / "model.safetensors", cold=False)
    whole = describe_model(whole.folder).on_rank(RANK)  # The given one has its graph already.
    with watch.timing("opening"):
        source = open_weights(whole)
    with watch.timing("sizing"):
        sizes.weight_bytes(whole.graph, source.encoding, _DTYPE)
    for _ in range(args.repeats):
        source = open_weights(model)
        with watch.timing("digest"):
            source.digest_share()
    digest_scale = _file_bytes(whole) / RANK.size / _file_bytes(model)

    print("The rest of that rank's start:")
    for job, scale, meaning in (
        ("opening", 1, "matching all of the model's tensors with its graph"),
        ("sizing", 1, "building the rank's graph, and sizing its weights"),
        ("digest", digest_scale, "hashing the rank's share of the files, estimated"),
    ):
        wall_s, cpu_s = watch.median(job)
        print(f"  {wall_s * scale:6.1f} s, {cpu_s * scale:6.1f} s of CPU: {meaning}")


def _file_bytes(model: Model) -> int:
    return (model.folder / "model.safetensors").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--experts",
        type=command.positive_int,
        default=64,
        help="how many to write, at 25 MB each (default %(default)s)",
    )
    parser.add_argument("--repeats", type=command.positive_int, default=7)
    parser.add_argument(
        "--cold", action="store_true", help="drop the file from the page cache before each read"
    )
    parser.add_argument(
        "--small-pages",
        action="store_true",
        help="write a page at a time, so that the page cache has no huge pages and is slow to map",
    )
    parser.add_argument(
        "--row-chunks", action="store_true", help="also time unpacking on the host, for comparison"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        layer_folder = save_shape(
            Path(root, "layer"),
            MODEL,
            num_hidden_layers=1,
            first_k_dense_replace=0,
            n_routed_experts=args.experts,
            num_experts_per_tok=1,
            vocab_size=_VOCABULARY,
        )
        whole_folder = save_shape(Path(root, "whole"), MODEL)
        command.say("Writing the checkpoints.")
        write_checkpoint(layer_folder, mmap.PAGESIZE if args.small_pages else _LARGE_WRITE_BYTES)
        write_checkpoint(whole_folder, write_bytes=None)
        model = describe_model(layer_folder).on_rank(RANK)
        whole = describe_model(whole_folder).on_rank(RANK)

        estimates = []
        for part in PARTS:
            watch = Stopwatch(layer_folder / "model.safetensors", cold=args.cold)
            estimates.append(measure_part(part, model, whole, args, watch))
        print(f"A whole rank of {RANK.size}, estimated by scaling each part:")
        totals = {}
        for job in estimates[0]:
            totals[job] = Times(
                wall_s=sum(estimate[job].wall_s for estimate in estimates),
                cpu_s=sum(estimate[job].cpu_s for estimate in estimates),
            )
        _print_times(totals)
        measure_rest_of_start(model, whole, args)


if __name__ == "__main__":
    command.run(main)
