"""Llama 4: [f(a=1, b="x"), g()], perhaps between <|python_start|> and <|python_end|>"""

import ast
import json
import re
from typing import Any

from kvrelay.text.tools.format import Schemas, ToolCall, ToolFormat

_END = "<|python_end|>"
_JSON_NAMES = {"true": True, "false": False, "null": None}
# A tool's name may hold a hyphen and an argument's may be a keyword, so Python gets only values.
_NAME = re.compile(r"\s*([\w.-]+)\s*\(\s*")
_KEY = re.compile(r"([\w-]+)\s*=")
_COMMA = re.compile(r"\s*,?\s*")
_PIECE = re.compile(
    r"""(?s)'''(?:[^\\]|\\.)*?'''|\"\"\"(?:[^\\]|\\.)*?\"\"\""""
    r"""|(?!''')'(?:[^'\\]|\\.)*+'|(?!\"\"\")"(?:[^"\\]|\\.)*+"|[^'"()\[\]{},]+|[^'"]"""
)
_MAX_DEPTH = 64  # Python's own parser may run out of stack


def _parse(text: str, schemas: Schemas) -> list[ToolCall]:
    text = text.strip().removesuffix(_END).rstrip()
    if not (text.startswith("[") and text.endswith("]")):
        raise ValueError("not a list")
    text, at, calls = text[1:-1].rstrip(), 0, []
    while at < len(text):
        name = _expect(_NAME, text, at)
        at, arguments = name.end(), {}
        while not text.startswith(")", at):
            key = _expect(_KEY, text, at)
            end = _value_end(text, key.end())
            arguments[key[1]] = _value(text[key.end() : end].strip())
            at = _expect(_COMMA, text, end).end()
        at = _expect(_COMMA, text, at + 1).end()
        calls.append(ToolCall(name[1], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
    return calls


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise ValueError("not a call")


def _value_end(text: str, at: int) -> int:
    depth = 0
    while (piece := _expect(_PIECE, text, at)[0]) not in (",", ")") or depth:
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if not 0 <= depth <= _MAX_DEPTH:
            raise ValueError("unbalanced, or too deep")
        at += len(piece)
    return at


def _value(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        pass
    try:
        return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, MemoryError, TypeError) as error:
        raise ValueError("not a literal") from error


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.Name(name) if name in _JSON_NAMES:
            return _JSON_NAMES[name]
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
    raise ValueError("not a literal")


FORMAT = ToolFormat("<|python_start|>", None, _parse, bare_prefix="[", inner_markers=(_END,))
