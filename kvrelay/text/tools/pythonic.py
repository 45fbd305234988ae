"""Llama 4's format: [f(a=1, b="x"), g()], perhaps between <|python_start|> and <|python_end|>

A tool's name may hold a hyphen, and an argument's name may be a keyword. So regexes take the calls
apart, and Python's parser sees only the values.
"""

import ast
import json
import re
from typing import Any

from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas, expect

_END_MARKER = "<|python_end|>"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_CALL_START = re.compile(r"\s*([\w.-]+)\s*\(\s*")
_ARGUMENT_START = re.compile(r"([\w-]+)\s*=")
_OPTIONAL_COMMA = re.compile(r"\s*,?\s*")
_LEXEME = re.compile(
    "|".join(
        [
            r"'''(?:[^\\]|\\.)*?'''",  # the four kinds of string
            r'"""(?:[^\\]|\\.)*?"""',
            r"(?!''')'(?:[^'\\]|\\.)*+'",
            r'(?!""")"(?:[^"\\]|\\.)*+"',
            r"""[^'"()\[\]{},]+""",  # a run without quotes, brackets or commas
            r"""[^'"]""",  # one bracket or comma
        ]
    ),
    re.DOTALL,
)
_MAX_DEPTH = 64  # Python's own parser may run out of stack on deeper brackets.


def _parse(text: str, schemas: ToolSchemas) -> list[ToolCall]:
    text = text.strip().removesuffix(_END_MARKER).rstrip()
    if not (text.startswith("[") and text.endswith("]")):
        raise ValueError("not a list")
    text = text[1:-1].rstrip()
    calls = []
    position = 0
    while position < len(text):
        call, call_end = _parse_call(text, position)
        calls.append(call)
        position = expect(_OPTIONAL_COMMA, text, call_end).end()
    return calls


def _parse_call(text: str, start: int) -> tuple[ToolCall, int]:
    """Returns the call that begins at `start`, and the position after its parenthesis."""
    name = expect(_CALL_START, text, start)
    position = name.end()
    arguments = {}
    while not text.startswith(")", position):
        key = expect(_ARGUMENT_START, text, position)
        value_end = _value_end(text, key.end())
        arguments[key[1]] = _parse_value(text[key.end() : value_end].strip())
        position = expect(_OPTIONAL_COMMA, text, value_end).end()
    arguments_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(name[1], arguments_json), position + 1


def _value_end(text: str, position: int) -> int:
    """Returns the position of the comma or the parenthesis that ends an argument's value."""
    depth = 0
    while True:
        lexeme = expect(_LEXEME, text, position)[0]
        if depth == 0 and lexeme in (",", ")"):
            return position
        if lexeme in ("(", "[", "{"):
            depth += 1
        elif lexeme in (")", "]", "}"):
            depth -= 1
        if not 0 <= depth <= _MAX_DEPTH:
            raise ValueError("unbalanced, or too deep")
        position += len(lexeme)


def _parse_value(text: str) -> Any:
    """Parses JSON, or else a Python literal. Models write both."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        pass
    try:
        return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, MemoryError, TypeError) as error:
        raise ValueError("not a literal") from error


def _literal(node: ast.expr | None) -> Any:
    """Evaluates only what JSON can hold. Unlike ast.literal_eval, it takes JSON's constants."""
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.Name(name) if name in _JSON_CONSTANTS:
            return _JSON_CONSTANTS[name]
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
    raise ValueError("not a literal")


FORMAT = ToolFormat(
    opener="<|python_start|>",
    closer=None,
    parse=_parse,
    bare_prefix="[",
    inner_markers=(_END_MARKER,),
)
