"""Llama 4's format: [f(a=1, b="x"), g()], perhaps between <|python_start|> and <|python_end|>

Depending on its prompt, the model writes Llama 3's JSON instead, so both are read. Llama 3.2 writes
such lists too, perhaps after <|python_tag|>.
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.json_formats import JSON_CALL, read_json_call
from kvrelay.text.tools.python_values import KEYWORD, LITERAL_STARTS, PYTHON
from kvrelay.text.tools.scanner import Reading, Scanner

_NAME = re.compile(r"[\w.-]*")
_PYTHON_CALL = r"[\w.-]++\(\s*+(?:[\w-]++\s*+=|\))"


def _read_call(scanner: Scanner, call: Call) -> Reading[None]:
    if (yield from scanner.peek()) == "{":
        return (yield from read_json_call(scanner, call))
    name = yield from scanner.take(_NAME)
    yield from scanner.blanks()
    yield from scanner.expect("(")
    call.resembles_call = name in call.schemas
    is_announced = call.is_marked and name in call.schemas
    if is_announced or (yield from _begins_with_literal_argument(scanner)):
        call.begin(name)
    yield from PYTHON.copy_arguments(scanner, call, closer=")")
    # Anything else after the call makes it a part of an expression, such as a comprehension.
    end = scanner.position
    is_followed = (yield from scanner.accept_after_blanks(",", "]", ";")) or (
        yield from scanner.look_ahead(_read_head_of_next_call(scanner, call))
    )
    if not is_followed:
        yield from call.expect_end(scanner)
    scanner.rewind(end)
    if not call.has_started:
        call.begin(name)


def _read_head_of_next_call(scanner: Scanner, call: Call) -> Reading[bool]:
    """Is for a list that lacks a comma."""
    yield from scanner.blanks()
    name = yield from scanner.take(_NAME)
    return name in call.schemas and (yield from scanner.peek()) == "("


def _begins_with_literal_argument(scanner: Scanner) -> Reading[bool]:
    """Tells f(a=1 from Python code such as f(x) or f(a=x)."""
    start = scanner.position
    yield from scanner.blanks()
    found = (
        (yield from scanner.take(KEYWORD))
        and (yield from scanner.accept_after_blanks("="))
        and (yield from scanner.accept_after_blanks(*LITERAL_STARTS))
    )
    scanner.rewind(start)
    return bool(found)


FORMAT = ToolFormat(
    read_call=_read_call,
    openers=("<|python_start|>", "<|python_tag|>"),
    closer="<|python_end|>",
    list_element=re.compile(f"{_PYTHON_CALL}|{JSON_CALL.pattern}"),
    bare_starts=("{", "["),
)
