"""Measures `kvrelay plan` on the largest model, and what the checks add to a healthy start."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks import command
from benchmarks.servers import KVRELAY, kvrelay_server, running
from kvrelay.errors import StartError
from kvrelay.models.registry import describe_model
from support.shapes import save_shape
from support.tiny import byte_tokenizer

_FITS = ["--gpus", "8xH200", "-tp", "8", "--max-model-len", "262144"]
_TOO_SMALL = ["--gpus", "2x24GB"]  # This makes the longest search for what would fit.
_ITEM_BYTES = {"BF16": 2, "I32": 4}
_INT4_PER_WORD = 8
_HEADER_LENGTH_BYTES = 8

# This script does what `serve` does before it starts a worker.
_START_WITH_CHECKS = """
import os, sys
from kvrelay.cli import flags, main
main.probe_pydantic(sys.argv[1:])
config = flags.parse(sys.argv[1:])
main.import_native_libraries(config)
from kvrelay.cli import serve
serve.check(config, serve.Display())
os._exit(0)
"""
# This one has the same imports, and none of the checks.
_START_WITHOUT_CHECKS = """
import os, sys
from kvrelay.cli import flags, main
flags.parse(sys.argv[1:])
from kvrelay.cli import serve
os._exit(0)
"""


class Cost(NamedTuple):
    median_s: float
    peak_mb: float


class _Tensor(NamedTuple):
    dtype: str
    shape: list[int]


def measure(argv: list[str], repeat: int, expected_status: int = 0) -> Cost:
    """Runs a command `repeat` times, and returns what it cost."""
    times_s = []
    peak_mb = 0.0
    for _ in range(repeat):
        began_s = time.perf_counter()
        child = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(child.pid, 0)
        times_s.append(time.perf_counter() - began_s)
        child.returncode = os.waitstatus_to_exitcode(wait_status)
        peak_mb = max(peak_mb, usage.ru_maxrss * 1024 / 1e6)
        if child.returncode != expected_status:
            raise StartError(f"{' '.join(argv)} ended with status {child.returncode}.")
    return Cost(statistics.median(times_s), peak_mb)


def write_sparse_checkpoint(folder: Path) -> None:
    """Writes a safetensors file for each layer, with a real header and a hole for its data."""
    # `plan` refuses a folder that has weights but no tokenizer.
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tensors = _int4_tensors(folder)
    layers = groupby(sorted(tensors), key=lambda name: name.split(".")[:3])
    for number, (_, names) in enumerate(layers):
        layer = {name: tensors[name] for name in names}
        _write_sparse_file(folder / f"part-{number}.safetensors", layer)


def _int4_tensors(folder: Path) -> dict[str, _Tensor]:
    """Returns the tensors that a compressed-tensors checkpoint of this model would have."""
    model = describe_model(folder)
    assert model.scheme
    tensors = {}
    for weight in model.graph.tensors:
        if rule := model.scheme.rule_for(weight.name):
            rows, inputs = weight.shape
            tensors[f"{weight.name}_packed"] = _Tensor("I32", [rows, inputs // _INT4_PER_WORD])
            tensors[f"{weight.name}_scale"] = _Tensor("BF16", [rows, inputs // rule.inputs])
            tensors[f"{weight.name}_shape"] = _Tensor("I32", [2])
        else:
            tensors[weight.name] = _Tensor("BF16", list(weight.shape))
    return tensors


def _write_sparse_file(path: Path, tensors: dict[str, _Tensor]) -> None:
    header = {}
    data_bytes = 0
    for name, (dtype, shape) in tensors.items():
        start = data_bytes
        data_bytes += math.prod(shape) * _ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, data_bytes]}
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_HEADER_LENGTH_BYTES, "little") + encoded)
        file.truncate(file.tell() + data_bytes)


def report_plan(repeat: int) -> None:
    def show(label: str, cost: Cost) -> None:
        print(f"{label:<44}{cost.median_s:>6.2f} s{cost.peak_mb:>7.0f} MB", flush=True)

    with tempfile.TemporaryDirectory(prefix="kvrelay-shape-") as folder:
        save_shape(Path(folder), "kimi-k2-thinking-int4")
        fits = [*KVRELAY, "plan", folder, *_FITS]
        too_small = [*KVRELAY, "plan", folder, *_TOO_SMALL]
        show("plan, Kimi-K2's config, fits", measure(fits, repeat))
        show("plan, Kimi-K2's config, too small", measure(too_small, repeat, expected_status=1))
        # A child's peak memory starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as other_process:
            other_process.submit(write_sparse_checkpoint, Path(folder)).result()
        show("plan, Kimi-K2's headers, fits", measure(fits, repeat))


def added_by_checks_s(serve_args: list[str], repeat: int) -> float:
    def time_script(script: str) -> float:
        return measure([sys.executable, "-P", "-c", script, "serve", *serve_args], repeat).median_s

    return time_script(_START_WITH_CHECKS) - time_script(_START_WITHOUT_CHECKS)


async def served_bytes(folder: Path, flags: list[str]) -> int:
    async with running(kvrelay_server("kvrelay", folder, flags)) as started:
        await started.warm_up()
        return started.pss_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument(
        "--repeat", type=command.positive_int, default=3, help="(default %(default)s)"
    )
    args = parser.parse_args()
    report_plan(args.repeat)

    with command.model_folder(args) as folder:
        flags = command.engine_flags(args)
        serve_args = [str(folder), "--port", "0", "--grpc-port", "0", *flags]
        # A small difference between two times needs more samples than one time does.
        added_s = added_by_checks_s(serve_args, repeat=3 * args.repeat)
        print(f"The checks add {added_s:.2f} s for {command.model_name(args)}.")

        plan = json.loads(subprocess.check_output([*KVRELAY, "plan", *serve_args, "--json"]))
        planned_gb = plan["host_bytes"] / 1e9
        taken_gb = uvloop.run(served_bytes(folder, flags)) / 1e9
        print(f"Host memory: {planned_gb:.2f} GB planned, {taken_gb:.2f} GB taken (PSS).")


if __name__ == "__main__":
    command.run(main)
