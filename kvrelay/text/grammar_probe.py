"""Tries a client's grammars in a child process, before any worker sees them.

A long chain of $refs overflows llguidance's stack, and some regexes keep it busy for minutes.
Nothing can stop either inside a process, so here they cost only their own request. A small server
forks a child for each trial, which takes a millisecond and leaves no memory behind.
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
from dataclasses import asdict, dataclass
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.errors import UnavailableError
from kvrelay.text.grammar import any_of, assemble

_STACK_BYTES = 6 << 20  # well below what engine/sampling/masks.py gives a worker's threads
_MAX_PROBLEM_CHARS = 1000


@dataclass(frozen=True)
class Candidate:
    """A grammar to be tried."""

    body: str
    what: str  # as an error names it
    strict: bool = True  # if not, a schema's keywords that cannot be enforced are left to the model
    is_ebnf: bool = False  # the body is the client's own GBNF or Lark


@dataclass(frozen=True)
class Verdict:
    problem: str = ""  # empty if every grammar can be enforced
    converted: str = ""  # the last body as Lark, if it was EBNF


@dataclass(frozen=True)
class _Findings:
    error: str = ""
    warning: str = ""  # names a keyword that cannot be enforced


class TrialServer:
    """For one thread."""

    def __init__(self, cpu_s: float, memory_bytes: int) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(cpu_s), str(memory_bytes)]
        self._process: subprocess.Popen[bytes] | None = None

    def judge(self, candidates: Sequence[Candidate]) -> Verdict | None:
        """None if the grammars together need more time or memory than this server gives.

        The last candidate is the reply's grammar. Any others are the JSON schemas within it, which
        are compiled only to find the one that an error or a warning comes from.
        """
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # it would quote the grammar
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(list(map(asdict, candidates))).encode() + b"\n")
            self._process.stdin.flush()
        if not (answer := self._process.stdout.readline()):
            self._process.wait()
            raise UnavailableError("The process that compiles grammars has ended.")
        exit_code, verdict = json.loads(answer)
        if exit_code == -signal.SIGSEGV:
            return Verdict(f"{candidates[-1].what} cannot be enforced: it is too deep to compile.")
        return Verdict(**json.loads(verdict)) if exit_code == 0 else None


def _serve(cpu_s: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer("byte")  # enough for this, and made at once
    for line in sys.stdin.buffer:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            _be_child(line, tokenizer, writing, cpu_s, memory_bytes)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            verdict = pipe.read()
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps([exit_code, verdict]), flush=True)


def _be_child(
    line: bytes, tokenizer: LLTokenizer, pipe: int, cpu_s: float, memory_bytes: int
) -> NoReturn:
    def answer() -> None:
        verdict = _judge([Candidate(**fields) for fields in json.loads(line)], tokenizer)
        with os.fdopen(pipe, "w") as output:
            json.dump(asdict(verdict), output)
        os._exit(0)

    try:
        with suppress(ValueError):  # the limit may be lower already
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        thread = threading.Thread(target=answer)  # for its stack of a known size
        thread.start()
        thread.join()
    finally:
        os._exit(1)


def _judge(candidates: Sequence[Candidate], tokenizer: LLTokenizer) -> Verdict:
    *parts, whole = candidates
    try:
        converted = any_to_lark(whole.body) if whole.is_ebnf else ""
    except MemoryError:
        raise
    except Exception as error:  # the converter raises plain Exceptions
        return Verdict(f"The grammar is neither GBNF nor Lark: {error}"[:_MAX_PROBLEM_CHARS])
    found = _compile(converted or whole.body, tokenizer)
    if found.error:
        culprit = _first_problem(parts, tokenizer, strict=False)
        return Verdict(culprit or _problem(whole, found.error))
    if found.warning and whole.strict:
        return Verdict(_problem(whole, found.warning))
    if found.warning:
        strict_parts = [part for part in parts if part.strict]
        return Verdict(_first_problem(strict_parts, tokenizer, strict=True), converted)
    return Verdict(converted=converted)


def _first_problem(parts: Sequence[Candidate], tokenizer: LLTokenizer, *, strict: bool) -> str:
    """Searches by halves, because schemas compile five times faster together than one by one."""
    if not parts:
        return ""
    found = _compile(any_of([part.body for part in parts]), tokenizer)
    cause = found.error or (found.warning if strict else "")
    if not cause:
        return ""
    if len(parts) == 1:
        return _problem(parts[0], cause)
    middle = len(parts) // 2
    in_first_half = _first_problem(parts[:middle], tokenizer, strict=strict)
    return in_first_half or _first_problem(parts[middle:], tokenizer, strict=strict)


def _problem(candidate: Candidate, cause: str) -> str:
    return f"{candidate.what} cannot be enforced: {cause[:_MAX_PROBLEM_CHARS]}"


def _compile(body: str, tokenizer: LLTokenizer) -> _Findings:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, assemble(body, {}), log_level=0, limits=limits)
    matcher.compute_bitmask()
    if error := matcher.get_error():
        return _Findings(error=_cause(error))
    # JSON Schema makes an unknown format a mere note.
    warnings = (w for w in matcher.get_grammar_warnings() if not w.startswith("Unknown format"))
    return _Findings(warning=next(warnings, ""))


def _cause(error: str) -> str:
    if error.startswith("NoExtension"):
        return "nothing satisfies it."
    # llguidance's errors go on to quote the grammar, which the client did not write.
    lines = [line.strip() for line in error.splitlines()]
    cause = next((line for line in lines if line.startswith("error: ")), lines[0])
    return cause.split("): ", 1)[-1] if cause.startswith("at ") else cause


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
