"""The `kvrelay` command. Each subcommand imports only what it uses: torch alone takes seconds."""

import argparse
import faulthandler
import gc
import os
import sys
import tempfile
import traceback
from importlib import import_module
from typing import NoReturn

from kvrelay.cli import flags
from kvrelay.errors import StartError
from kvrelay.preflight.environment import imports
from kvrelay.preflight.environment.fatal_log import (
    REPORT_FD_VARIABLE,
    root_cause,
    write_termination_log,
)
from kvrelay.services.runtime import open_files
from kvrelay.services.telemetry.logs import fatal_log

_YOUNG_OBJECTS = 50_000  # so that the collector seldom runs during imports or between tokens
_HOMES = {"bench": "kvrelay.bench.command"}  # the others are modules of their names, in kvrelay.cli


def main() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        args = flags.parse()
    except StartError as error:
        _fail(str(error))
    for notice in args.notices.values():
        print(notice, file=sys.stderr)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here multiplies with NumPy
    faulthandler.enable(all_threads=False)  # a crash in native code then shows who called it
    open_files.raise_limit()
    try:
        _import_with_care(args)
        name = "service" if args.command in flags.SERVICES else args.command
        getattr(import_module(_HOMES.get(name, f"kvrelay.cli.{name}")), name)(args)
    except StartError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os._exit(1)
    except Exception as error:
        if REPORT_FD_VARIABLE in os.environ:  # the output is a log already
            traceback.print_exc()
            _fail(root_cause(error))
        _fail(root_cause(error) + _save_trace())


def _import_with_care(args: argparse.Namespace) -> None:
    """A native library may abort or hang the process that imports it, so a child goes first."""
    if args.command not in ("serve", "prefill", "decode") or REPORT_FD_VARIABLE in os.environ:
        return
    transfers = args.command != "serve" and not getattr(args, "colocated", False)
    probe = imports.Imports([*imports.CORE, *[imports.NIXL] * transfers], args.import_timeout)
    for library in imports.CORE:
        probe.require(library)
        import_module(library.module)  # while the child tries the next
    probe.require()


def _save_trace() -> str:
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="kvrelay-", suffix=".log", delete=False
        ) as log:
            traceback.print_exc(file=log)
    except OSError:
        return f"\n{traceback.format_exc()}"
    return f"\nThe full trace: {log.name}"


def _fail(cause: str) -> NoReturn:
    if REPORT_FD_VARIABLE not in os.environ:
        write_termination_log(f"kvrelay: {cause}")
    fatal_log(cause)
    sys.exit(1)
