"""The child process in which native code is tried. Run as: probe FD TIMEOUT_S TARGET...

A target is a module to import, or MODULE:FUNCTION to call. Each gets one line of JSON on FD, unless
it ends the process.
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
    fd, timeout_s, *targets = sys.argv[1:]
    os.set_inheritable(int(fd), False)
    faulthandler.enable(all_threads=False)
    for target in targets:
        # Its timer needs no GIL, and ends a hung probe even if the parent is gone.
        faulthandler.dump_traceback_later(float(timeout_s), exit=True)
        os.write(int(fd), json.dumps(_attempt(target)).encode() + b"\n")
    os._exit(0)


def _attempt(target: str) -> dict[str, object]:
    name, _, function = target.partition(":")
    try:
        module = import_module(name)
        return {"value": getattr(module, function)() if function else None}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        inner: BaseException = error
        while inner.__cause__ and inner.__cause__.__traceback__:
            inner = inner.__cause__
        frames = [frame for frame, _ in traceback.walk_tb(inner.__traceback__)]
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        cause = str(error) if isinstance(error, StartError) else root_cause(error)
        return {"error": cause, "modules": modules}


if __name__ == "__main__":
    main()
