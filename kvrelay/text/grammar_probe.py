"""Probes a client's grammars: compiles them in a child process, before any worker sees them.

A long chain of $refs overflows llguidance's stack, and some regexes keep it busy for minutes.
Nothing can stop either inside a process, so here they cost only their own request. A small server
forks a child for each probe, which takes a millisecond and leaves no memory behind.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.errors import UnavailableError
from kvrelay.text.grammar import (
    any_of,
    assemble,
    from_ebnf,
    from_json,
    patterns_in,
    without_patterns,
)

_STACK_BYTES = 6 << 20  # well below what engine/sampling/masks.py gives a worker's threads
_MAX_PROBLEM_CHARS = 1000


@dataclass(frozen=True)
class GrammarSpec:
    """A grammar to be probed."""

    body: str
    description: str  # how an error names it, such as "The regex"
    strict: bool = True  # If not, a schema's unenforceable keywords are left to the model.
    is_ebnf: bool = False  # The body is the client's own GBNF or Lark.


@dataclass(frozen=True)
class CompileResult:
    """What a probe found out about a request's grammars."""

    problem: str = ""  # empty if every grammar can be enforced
    converted: str = ""  # the last body as Lark if it was EBNF, or without some patterns


@dataclass(frozen=True)
class _Diagnostics:
    """What llguidance said about one grammar."""

    error: str = ""
    warning: str = ""  # names a keyword that cannot be enforced


class ProbeServer:
    """Owns a server process, which it starts on demand. Only one thread may use it.

    A request is a line of JSON on the server's stdin, and so is the response on its stdout.
    """

    def __init__(self, cpu_s: float, memory_bytes: int) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(cpu_s), str(memory_bytes)]
        self._process: subprocess.Popen[bytes] | None = None

    def probe(self, grammars: Sequence[GrammarSpec]) -> CompileResult | None:
        """Probes the grammars, and returns None if they need more time or memory than is allowed.

        The last grammar is the reply's. Any others are the JSON schemas within it, which are
        compiled only to find the one that an error or a warning comes from.
        """
        request = json.dumps([asdict(grammar) for grammar in grammars])
        exit_code, child_output = json.loads(self._exchange(request))
        if exit_code == -signal.SIGSEGV:
            return CompileResult(_problem(grammars[-1], "it is too deep to compile."))
        if exit_code != 0:
            return None
        return CompileResult(**json.loads(child_output))

    def _exchange(self, request: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # Its errors would quote the client's grammar.
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # The read below reports a server that has ended.
            self._process.stdin.write(request.encode() + b"\n")
            self._process.stdin.flush()
        response: bytes = self._process.stdout.readline()
        if not response:
            self._process.wait()
            raise UnavailableError("The process that compiles grammars has ended.")
        return response


def _serve(cpu_s: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer("byte")  # Compiling needs no real vocabulary, and this loads at once.
    for request in sys.stdin.buffer:
        read_fd, write_fd = os.pipe()
        child_pid = os.fork()
        if child_pid == 0:
            _run_child(request, tokenizer, write_fd, cpu_s, memory_bytes)
        os.close(write_fd)
        with os.fdopen(read_fd) as pipe:
            child_output = pipe.read()
        _, status = os.waitpid(child_pid, 0)
        print(json.dumps([os.waitstatus_to_exitcode(status), child_output]), flush=True)


def _run_child(
    request: bytes, tokenizer: LLTokenizer, output_fd: int, cpu_s: float, memory_bytes: int
) -> NoReturn:
    """Probes within the limits, and exits with 0 only after it has written its result."""

    def probe_and_exit() -> None:
        grammars = [GrammarSpec(**fields) for fields in json.loads(request)]
        result = _probe(grammars, tokenizer)
        with os.fdopen(output_fd, "w") as output:
            json.dump(asdict(result), output)
        os._exit(0)

    try:
        with suppress(ValueError):  # The limit may be lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        # Unlike the main thread, a new one has a stack of a known size.
        thread = threading.Thread(target=probe_and_exit)
        thread.start()
        thread.join()
    finally:
        os._exit(1)


def _probe(grammars: Sequence[GrammarSpec], tokenizer: LLTokenizer) -> CompileResult:
    *schemas, reply_grammar = grammars
    try:
        converted = from_ebnf(reply_grammar.body) if reply_grammar.is_ebnf else ""
    except MemoryError:
        raise
    except Exception as error:  # The converter raises nothing narrower.
        return CompileResult(f"The grammar is not valid GBNF: {error}"[:_MAX_PROBLEM_CHARS])

    diagnostics = _compile(converted or reply_grammar.body, tokenizer)
    if diagnostics.error and (relaxed := _without_unsupported_patterns(grammars, tokenizer)):
        strict_schemas = [schema for schema in schemas if schema.strict]
        if problem := _first_problem(strict_schemas, tokenizer, strict=True):
            return CompileResult(problem)
        *schemas, reply_grammar = relaxed
        converted = reply_grammar.body
        diagnostics = _compile(converted, tokenizer)
    if diagnostics.error:
        schema_problem = _first_problem(schemas, tokenizer, strict=False)
        return CompileResult(schema_problem or _problem(reply_grammar, diagnostics.error))
    if not diagnostics.warning:
        return CompileResult(converted=converted)
    if reply_grammar.strict:
        return CompileResult(_problem(reply_grammar, diagnostics.warning))
    strict_schemas = [schema for schema in schemas if schema.strict]
    return CompileResult(_first_problem(strict_schemas, tokenizer, strict=True), converted)


def _without_unsupported_patterns(
    grammars: Sequence[GrammarSpec], tokenizer: LLTokenizer
) -> list[GrammarSpec] | None:
    """Leaves patterns with a look-ahead or the like to the model. Returns None if there is none."""
    reply_grammar = grammars[-1]
    if reply_grammar.strict:
        return None
    unsupported = {
        pattern
        for pattern in patterns_in(reply_grammar.body)
        if _compile(from_json({"type": "string", "pattern": pattern}), tokenizer).error
    }
    if not unsupported:
        return None
    return [replace(spec, body=without_patterns(spec.body, unsupported)) for spec in grammars]


def _first_problem(schemas: Sequence[GrammarSpec], tokenizer: LLTokenizer, *, strict: bool) -> str:
    """Returns the problem of the first schema that has one. If `strict`, a warning is a problem.

    It searches by halves, because schemas compile five times faster together than one by one.
    """
    if not schemas:
        return ""
    diagnostics = _compile(any_of([schema.body for schema in schemas]), tokenizer)
    cause = diagnostics.error or (diagnostics.warning if strict else "")
    if not cause:
        return ""
    if len(schemas) == 1:
        return _problem(schemas[0], cause)
    middle = len(schemas) // 2
    in_first_half = _first_problem(schemas[:middle], tokenizer, strict=strict)
    return in_first_half or _first_problem(schemas[middle:], tokenizer, strict=strict)


def _problem(grammar: GrammarSpec, cause: str) -> str:
    return f"{grammar.description} cannot be enforced: {cause[:_MAX_PROBLEM_CHARS]}"


def _compile(body: str, tokenizer: LLTokenizer) -> _Diagnostics:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, assemble(body, added_ids={}), log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some errors show only when the first mask is computed.
    if error := matcher.get_error():
        return _Diagnostics(error=_cause_of(error))
    for warning in matcher.get_grammar_warnings():
        if not warning.startswith("Unknown format"):  # JSON Schema lets a validator ignore those.
            return _Diagnostics(warning=warning)
    return _Diagnostics()


def _cause_of(error: str) -> str:
    """Cuts llguidance's error down to its cause. The rest quotes Lark that the client never saw."""
    if error.startswith("NoExtension"):
        return "nothing satisfies it."
    lines = [line.strip() for line in error.splitlines()]
    cause = next((line for line in lines if line.startswith("error: ")), lines[0])
    begins_with_location = cause.startswith("at ")
    return cause.split("): ", 1)[-1] if begins_with_location else cause


if __name__ == "__main__":
    _serve(cpu_s=float(sys.argv[1]), memory_bytes=int(sys.argv[2]))
