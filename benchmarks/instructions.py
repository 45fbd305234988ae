"""Counts the instructions in the hot loops of the attention kernels. It needs no GPU.

An H100's SM issues 128 lanes' instructions and 4,096 bfloat16 FLOPs a clock. A score of a head of
128 dimensions takes 512 FLOPs, so the tensor cores leave time for 16 instructions a score.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import command
from kvrelay.models.registry import describe_model
from support.cubins import SHARED_KIB, Cubin, compile_model
from support.sass import Loop
from support.shapes import SHAPES, save_shape

_KERNELS = ("_attend_prefills", "_attend_expanded", "_attend_decodes")
_LAYERS = 4  # These have every kind of attention that the shapes have.


def describe(cubin: Cubin, loop: Loop, elements: int, unit: str) -> str:
    """Returns a line on one loop, each iteration of which handles this many elements."""
    return (
        f"{loop.instructions_per(elements):5.1f} instructions a {unit}: "
        f"{len(loop)} for each of {cubin.warps} warps, {loop.barriers} barriers, "
        f"{loop.unpipelined_loads} unpipelined loads, {loop.spills} spills"
    )


def report(cubin: Cubin, *, with_mix: bool) -> str:
    queries = cubin.constants["QUERY_BLOCK"]
    keys = cubin.constants["KEY_BLOCK"]
    lines = [
        f"{cubin.name}, {queries} queries by {keys} keys, {cubin.stages} stages: "
        f"{cubin.registers} registers, {cubin.spilled_bytes} bytes spilled, "
        f"{cubin.shared_bytes / 1024:.0f} KiB of shared memory"
    ]
    for loop in sorted(cubin.hot_loops, key=len):
        lines.append(f"  {describe(cubin, loop, queries * keys, 'score')}")
        if with_mix:
            counts = ", ".join(f"{count} {name}" for name, count in loop.mix.most_common())
            lines.append(f"        {counts}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "(default %(default)s)"
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b", help=default)
    parser.add_argument("--arch", type=int, choices=SHARED_KIB, default=90, help=default)
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16"], default="bfloat16", help=default
    )
    parser.add_argument("--fp8-kv", action="store_true", help="with an FP8 cache")
    parser.add_argument("--every-tile", action="store_true", help="not only the default tiles")
    parser.add_argument("--mix", action="store_true", help="also count each loop's opcodes")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="kvrelay-shape-") as folder:
        model = describe_model(save_shape(Path(folder), args.shape, num_hidden_layers=_LAYERS))
        cubins = compile_model(
            model,
            args.arch,
            args.dtype,
            every_candidate=args.every_tile,
            only=_KERNELS,
            kv_dtype="fp8" if args.fp8_kv else None,
        )
    for cubin in cubins:
        print(report(cubin, with_mix=args.mix))


if __name__ == "__main__":
    command.run(main)
