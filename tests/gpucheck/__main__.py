"""Reads the arguments of `make gpu-check`, and prints a report as `kvrelay doctor --gpu` does."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import gpucheck
from gpucheck.parts import PARTS
from kvrelay.cli.doctor import report_and_exit
from kvrelay.errors import StartError
from kvrelay.gpucheck.report import run_parts, select_parts, unusable_gpu
from kvrelay.preflight.environment import findings
from kvrelay.preflight.environment.import_timeout import DOCTOR_TIMEOUT_S
from kvrelay.preflight.environment.imports import TRITON, ImportProbes
from support.interpreter import quick_interpreter_environment


def examine_gpu(parts):
    started_s = time.monotonic()
    yield from findings.versions()
    if problem := unusable_gpu(DOCTOR_TIMEOUT_S):
        yield problem
        return
    libraries = [findings.DRIVER_PROBE, findings.TORCH_PROBE, TRITON]
    yield from findings.gpu_stack(ImportProbes(libraries, DOCTOR_TIMEOUT_S))
    yield from run_parts(parts, interpreted=False, started_s=started_s)


def examine_interpreter(parts):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(quick_interpreter_environment(Path(folder)))
        yield from run_parts(parts, interpreted=True, started_s=time.monotonic())


def main():
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=gpucheck.__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu: interpreted, at small sizes"
    )
    args = parser.parse_args()
    interpreted = args.device == "cpu"
    try:
        parts = select_parts(PARTS, args.parts, interpreted=interpreted)
    except StartError as error:
        parser.error(str(error))
    examine = examine_interpreter if interpreted else examine_gpu
    report_and_exit(examine(parts), as_json=False)


main()
