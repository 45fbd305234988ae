"""What `plan` takes for the largest model, and what the checks add to a healthy start."""

import argparse
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

import uvloop

from benchmarks import command
from benchmarks.servers import KVRELAY, kvrelay_server, running
from kvrelay.errors import StartError
from kvrelay.models.registry import describe_model

_SHAPES = Path(__file__).parent.parent / "tests/support/shapes.py"
_FITS = ["--gpus", "8xH200", "-tp", "8", "--max-model-len", "262144"]
_TOO_SMALL = ["--gpus", "2x24GB"]  # the longest search for what would fit
_ITEM_BYTES = {"BF16": 2, "I32": 4}
# The same imports, with all that `serve` does before it starts a worker, and with none of it.
_UNCHECKED = (
    "import os, sys; from kvrelay.cli import flags, main; words = sys.argv[1:]; "
    "{}; config = flags.parse(words); {}; from kvrelay.cli import serve; {}; os._exit(0)"
)
_CHECKED = _UNCHECKED.format(
    "main.probe_pydantic(words)",
    "main.import_native_libraries(config)",
    "serve.check(config, serve.Display())",
)


def measure(words: list[str], repeat: int, status: int = 0) -> tuple[float, float]:
    """The median seconds, and the peak MB, of a command."""
    times_s, peak_mb = [], 0.0
    for _ in range(repeat):
        began_s = time.perf_counter()
        child = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, ending, usage = os.wait4(child.pid, 0)
        times_s.append(time.perf_counter() - began_s)
        child.returncode = os.waitstatus_to_exitcode(ending)
        peak_mb = max(peak_mb, usage.ru_maxrss * 1024 / 1e6)
        if child.returncode != status:
            raise StartError(f"{' '.join(words)} ended with status {child.returncode}.")
    return statistics.median(times_s), peak_mb


def write_hollow_shards(folder: Path) -> None:
    """Real headers, a shard for each layer. The data are holes, and take no disk."""
    model, tensors = describe_model(folder), {}
    assert model.scheme
    for weight in model.graph.tensors:
        if rule := model.scheme.rule_for(weight.name):
            rows, inputs = weight.shape
            tensors[f"{weight.name}_packed"] = ("I32", [rows, inputs // 8])
            tensors[f"{weight.name}_scale"] = ("BF16", [rows, inputs // rule.inputs])
            tensors[f"{weight.name}_shape"] = ("I32", [2])
        else:
            tensors[weight.name] = ("BF16", list(weight.shape))
    for number, (_, names) in enumerate(groupby(sorted(tensors), lambda n: n.split(".")[:3])):
        header, end = {}, 0
        for name in names:
            dtype, shape = tensors[name]
            start, end = end, end + math.prod(shape) * _ITEM_BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / f"part-{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)


async def served_bytes(folder: Path, flags: list[str]) -> int:
    async with running(kvrelay_server("kvrelay", folder, flags)) as started:
        await started.target.send(512, 8)
        return started.pss_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument("--repeat", type=int, default=3, help="(default 3)")
    args = parser.parse_args()

    def show(label: str, seconds: float, megabytes: float) -> None:
        print(f"{label:<44}{seconds:>6.2f} s{megabytes:>7.0f} MB", flush=True)

    with tempfile.TemporaryDirectory(prefix="kvrelay-shape-") as name:
        runpy.run_path(str(_SHAPES))["save_shape"](Path(name), "kimi-k2-thinking-int4")
        plan = [*KVRELAY, "plan", name]
        show("plan, Kimi-K2's config, fits", *measure([*plan, *_FITS], args.repeat))
        show("plan, Kimi-K2's config, too small", *measure([*plan, *_TOO_SMALL], args.repeat, 1))
        with ProcessPoolExecutor(1) as other:  # a child's peak starts from its parent's
            other.submit(write_hollow_shards, Path(name)).result()
        show("plan, Kimi-K2's headers, fits", *measure([*plan, *_FITS], args.repeat))

    with command.model_folder(args) as folder:
        flags = command.engine_flags(args)
        words = ["serve", str(folder), "--port", "0", "--grpc-port", "0", *flags]
        checked_s, unchecked_s = (
            measure([sys.executable, "-P", "-c", script, *words], 3 * args.repeat)[0]
            for script in (_CHECKED, _UNCHECKED.format("pass", "pass", "pass"))
        )
        print(f"The checks add {checked_s - unchecked_s:.2f} s for {command.model_name(args)}.")
        planned = json.loads(subprocess.check_output([*KVRELAY, "plan", *words[1:], "--json"]))
        taken_bytes = uvloop.run(served_bytes(folder, flags))
        print(f"Host memory: {planned['host_bytes'] / 1e9:.2f} GB planned, ", end="")
        print(f"{taken_bytes / 1e9:.2f} GB taken (PSS).")


if __name__ == "__main__":
    command.run(main)
