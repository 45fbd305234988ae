"""The `kvrelay` command. Each subcommand imports only what it uses: torch alone takes seconds."""

import faulthandler
import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Sequence
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NoReturn

from kvrelay.cli import flags
from kvrelay.errors import StartError
from kvrelay.preflight.environment import imports
from kvrelay.preflight.environment.fatal_log import (
    REPORT_FD_VARIABLE,
    root_cause,
    write_termination_log,
)
from kvrelay.preflight.environment.import_timeout import (
    DOCTOR_TIMEOUT_S,
    START_TIMEOUT_S,
    peek_import_timeout,
)
from kvrelay.services.runtime import open_files
from kvrelay.services.telemetry.logs import fatal_log

if TYPE_CHECKING:
    from kvrelay.config.options import CommandConfig

# With this many new objects between collections, the collector seldom runs during imports or
# between tokens.
_GC_THRESHOLD = 50_000
_INTERRUPTED_STATUS = 130
_COMMANDS_THAT_LOAD_A_MODEL = ("serve", "prefill", "decode")
_PYDANTIC = imports.Library("pydantic-core", "pydantic_core")


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    words = sys.argv[1:]
    try:
        probe_pydantic(words)
        config = flags.parse(words)
        _prepare_process()
        import_native_libraries(config)
        run_command = resolve_name(flags.COMMANDS[config.command].function)
        run_command(config)
    except StartError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)
    except BrokenPipeError:  # The reader has left, as `| head` does.
        os._exit(1)
    except Exception as error:
        if _is_supervised():  # The output is a log already.
            traceback.print_exc()
            _fail(root_cause(error))
        _fail(root_cause(error) + _save_trace())


def import_native_libraries(config: "CommandConfig") -> None:
    """Imports what `serve` or a worker needs, each library after a child process has survived it.

    A broken native library may abort or hang the process that imports it, without a word.
    """
    from kvrelay.config.commands import ServeConfig, WorkerConfig

    if config.command not in _COMMANDS_THAT_LOAD_A_MODEL or _is_supervised():
        return
    assert isinstance(config, ServeConfig | WorkerConfig)
    libraries = list(imports.CORE)
    if isinstance(config, WorkerConfig) and config.transfers_kv:
        libraries.append(imports.NIXL)
    probe = imports.ImportProbes(libraries, config.import_timeout)
    for library in imports.CORE:
        probe.require(library)
        import_module(library.module)  # Meanwhile the child tries the next one.
    probe.require()


def probe_pydantic(words: Sequence[str]) -> None:
    """Tries pydantic's native core in a child process, since reading the flags imports it."""
    if not words or "--help" in words or _is_supervised():
        return
    if words[0] in _COMMANDS_THAT_LOAD_A_MODEL:
        imports.ImportProbes([_PYDANTIC], peek_import_timeout(words, START_TIMEOUT_S)).require()
    elif words[0] == "doctor":
        probe = imports.ImportProbes([_PYDANTIC], peek_import_timeout(words, DOCTOR_TIMEOUT_S))
        if failure := probe.outcome(_PYDANTIC).failure:
            from kvrelay.cli.doctor import report_and_exit
            from kvrelay.preflight.environment.findings import Finding

            report_and_exit([Finding("Libraries", failure, "failed")], as_json="--json" in words)


def _prepare_process() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # No matmul here uses NumPy.
    faulthandler.enable(all_threads=False)  # A crash in native code then shows who called it.
    open_files.raise_limit()


def _is_supervised() -> bool:
    """Returns whether a supervisor started this process, and so has probed the libraries."""
    return REPORT_FD_VARIABLE in os.environ


def _save_trace() -> str:
    """Returns a line that says where the traceback was saved, or else the traceback itself."""
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="kvrelay-", suffix=".log", delete=False
        ) as log:
            traceback.print_exc(file=log)
    except OSError:
        return f"\n{traceback.format_exc()}"
    return f"\nThe full trace: {log.name}"


def _fail(cause: str) -> NoReturn:
    if not _is_supervised():
        write_termination_log(f"kvrelay: {cause}")
    fatal_log(cause)
    sys.exit(1)
