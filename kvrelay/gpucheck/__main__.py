"""The process of one part. Its arguments are the part as JSON, and "gpu" or "interpreter"."""

import faulthandler
import json
import os
import sys
import traceback

from kvrelay.errors import StartError
from kvrelay.gpucheck.parts import Part
from kvrelay.gpucheck.report import EXPLAINED_STATUS, INTERPRETER
from kvrelay.kernels.choice import use_interpreter
from kvrelay.preflight.environment.fatal_log import root_cause


def main() -> None:
    part_json, hardware = sys.argv[1:]
    part = Part(**json.loads(part_json))
    faulthandler.enable(all_threads=False)
    # Standard output is kept for the report. What libraries print there goes to standard error.
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if hardware == INTERPRETER:
        use_interpreter()
    try:
        for line in part.run(gpu=None if hardware == INTERPRETER else 0):
            print(line, file=report)
    except Exception as error:
        print(_explain(error), file=report)
        sys.exit(EXPLAINED_STATUS)


def _explain(error: Exception) -> str:
    if isinstance(error, StartError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"Not run: {error.name} is not installed."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{root_cause(error)}\nIt was in {frame.name}() in {frame.filename}, line {frame.lineno}."
    )


if __name__ == "__main__":
    main()
