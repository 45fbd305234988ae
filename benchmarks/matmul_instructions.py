"""Counts the instructions in the hot loops of the matmuls. It needs no GPU.

A decode step reads each weight once. At an H100's full bandwidth, its SMs have time for about 5
instructions for each INT4 weight.
"""

import argparse
import itertools

from benchmarks import command
from benchmarks.instructions import describe
from support.cubins import SHARED_KIB, CompilingDevice
from support.matmuls import ENCODINGS, SHAPES, compile_matmul, weights_per_iteration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "(default %(default)s)"
    parser.add_argument("--weights", nargs="+", choices=ENCODINGS, default=list(ENCODINGS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["down", "experts"])
    parser.add_argument("--rows", type=int, default=1, help=default)
    parser.add_argument("--arch", type=int, choices=SHARED_KIB, default=90, help=default)
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16"], default="bfloat16", help=default
    )
    args = parser.parse_args()

    for weights, shape in itertools.product(args.weights, args.shapes):
        device = CompilingDevice(args.dtype, args.arch, only={"tiled_matmul"})
        (cubin,) = compile_matmul(device, ENCODINGS[weights], SHAPES[shape], args.rows)
        counts = describe(cubin, cubin.hot_loop, weights_per_iteration(cubin), "weight")
        print(f"{weights:12}{shape:12}{counts}")


if __name__ == "__main__":
    command.run(main)
