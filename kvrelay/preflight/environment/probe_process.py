"""The child process in which native code is tried. Its arguments are: FD TIMEOUT_S TARGET...

A target is a module to import, or MODULE:FUNCTION to call. Each target gets one line of JSON on FD,
unless it ends the process. The line has either `value`, or `error` and `modules`.
"""

import faulthandler
import json
import os
import sys
import traceback
from importlib import import_module

from kvrelay.errors import StartError
from kvrelay.preflight.environment.fatal_log import root_cause


def main() -> None:
    report_fd = int(sys.argv[1])
    timeout_s = float(sys.argv[2])
    targets = sys.argv[3:]
    # The parent learns of this process's end from the pipe, so no grandchild may hold it open.
    os.set_inheritable(report_fd, False)
    faulthandler.enable(all_threads=False)
    for target in targets:
        # This timer needs no GIL, and it ends a hung probe even if the parent is gone.
        faulthandler.dump_traceback_later(timeout_s, exit=True)
        report = _probe(target)
        os.write(report_fd, json.dumps(report).encode() + b"\n")
    os._exit(0)


def _probe(target: str) -> dict[str, object]:
    module_name, _, function_name = target.partition(":")
    try:
        module = import_module(module_name)
        return {"value": getattr(module, function_name)() if function_name else None}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, StartError) else root_cause(error)
        return {"error": cause, "modules": _modules_in_traceback(error)}


def _modules_in_traceback(error: BaseException) -> list[str]:
    """Returns the module of each frame of the error's first cause, the innermost frame last."""
    while error.__cause__ and error.__cause__.__traceback__:
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame.f_globals.get("__name__", "") for frame in frames]


if __name__ == "__main__":
    main()
