"""Runs each part in a process of its own, because one bad access ends a whole CUDA context."""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gpucheck
from gpucheck.parts import PARTS
from kvrelay.kernels.choice import why_no_cuda
from support.interpreter import use_quick_interpreter

MISSING_PACKAGE_STATUS = 77
OUTCOMES = {0: "passed", MISSING_PACKAGE_STATUS: "NOT RUN"}  # by exit status
# On a GPU, these two limits add up to under 8 minutes.
CHECKS_LIMIT_S = 250
TIMED_PART_LIMIT_S = 200
INTERPRETED_CHECKS_LIMIT_S = 1000


def run_here(name, device):
    gpu = 0 if device == "cuda" else None
    try:
        if gpu is None:
            use_quick_interpreter()
        PARTS[name].run(gpu)
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed")
        sys.exit(MISSING_PACKAGE_STATUS)


def run_in_subprocess(name, device, deadline_s):
    """Runs one part, prints its report, and returns its outcome."""
    started_s = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "gpucheck", "--device", device, "--here", name],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(0, deadline_s - started_s))
            outcome = OUTCOMES.get(process.returncode, "FAILED")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, _ = process.communicate()
            outcome = "OUT OF TIME"
    print(f"== {name}: {outcome} in {time.monotonic() - started_s:.0f} s\n{output}", flush=True)
    return outcome


def run_all(names, device):
    """Returns each part's outcome. The checks mostly compile, so they run one to a core."""
    checks = [name for name in names if not PARTS[name].is_timed]
    limit_s = CHECKS_LIMIT_S if device == "cuda" else INTERPRETED_CHECKS_LIMIT_S
    deadline_s = time.monotonic() + limit_s
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(lambda name: run_in_subprocess(name, device, deadline_s), checks)
        outcomes = dict(zip(checks, results, strict=True))
    for name in names:
        if PARTS[name].is_timed:
            outcomes[name] = run_in_subprocess(name, device, time.monotonic() + TIMED_PART_LIMIT_S)
    return outcomes


def parse_arguments():
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=gpucheck.__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu: small sizes"
    )
    parser.add_argument("--here", action="store_true", help="run one part in this process")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if args.here and len(args.parts) != 1:
        parser.error("--here takes one part")
    return args


def main():
    args = parse_arguments()
    on_gpu = args.device == "cuda"
    if on_gpu and (cause := why_no_cuda()):
        sys.exit(f"The GPU cannot be used: {cause}. ARGS='--device cpu' runs the same on the CPU.")
    if args.here:
        run_here(args.parts[0], args.device)
        return

    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    default_names = [name for name, part in PARTS.items() if on_gpu or part.on_cpu]
    outcomes = run_all(args.parts or default_names, args.device)
    for name, outcome in outcomes.items():
        print(f"{name:18}{outcome}")
    all_passed = all(outcome == "passed" for outcome in outcomes.values())
    sys.exit(0 if all_passed else 1)


main()
