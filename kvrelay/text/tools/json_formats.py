"""The formats whose calls are JSON objects that hold both the name and the arguments.

Hermes and Qwen: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
Llama 3: {"name": "f", "parameters": {"a": 1}}; {"name": ...}, perhaps after <|python_tag|>
Phi-4-mini: [{"name": "f", "arguments": {"a": 1}}, ...], perhaps after functools or <|tool_call|>
"""

import re

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.schemas import lists_argument
from kvrelay.text.tools.values import JSON

JSON_CALL = re.compile(
    r'\{\s*+(?:"(?:type|id)"\s*+:\s*+"[^"]*+"\s*+,\s*+)*+'
    r'"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"(?:arguments|parameters|id|type)"'
)

_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("id", "type")
_NO_ARGUMENTS = ("null", "None", "[]", '""')
_SCHEMA_KEYWORDS = ("type", "properties", "required", "additionalProperties", "title", "$schema")
EXTRA_BRACES = re.compile(r"\}*")
_BACKTICKS = re.compile("`*")


def read_json_arguments(scanner: Scanner, call: Call) -> Reading[set[str]]:
    """Reads arguments that stand alone between markers, and returns their keys."""
    fence = yield from scanner.accept_after_blanks("```", "```json")
    yield from scanner.blanks()
    keys: set[str] = set()
    if fence or not (yield from call.ends_without_arguments(scanner)):
        yield from scanner.expect("{")
        keys = yield from JSON.copy_arguments(scanner, call)
        yield from scanner.take(EXTRA_BRACES)
    if fence:
        yield from scanner.blanks()
        yield from scanner.take(_BACKTICKS)
    yield from call.expect_end(scanner)
    return keys


def read_json_call(scanner: Scanner, call: Call) -> Reading[None]:
    """Reads {"name": ..., "arguments": ...}, whose members may come in any order."""
    yield from scanner.expect("{")
    if call.is_marked:  # Some of Qwen2.5's templates show the model a call in doubled braces.
        yield from scanner.accept("{")
    name = ""
    arguments: set[str] | None = None
    has_remark = False
    while True:
        yield from scanner.blanks()
        try:
            key, _ = yield from JSON.read_key(scanner, call, is_argument=False)
        except MalformedError:  # What has been read of this key is no part of the arguments.
            raise MalformedError from None
        yield from scanner.blanks()
        if key == "name" and not name:
            name = yield from JSON.read_string(scanner, call)
            call.resembles_call = name in call.schemas
            if call.is_marked and name in call.schemas:
                call.begin(name)
        elif key in _ARGUMENT_KEYS and arguments is None:
            if name and not call.name and (yield from _are_surely_arguments(scanner, call, name)):
                call.begin(name)
            arguments = yield from _read_arguments(scanner, call)
        elif key in _IGNORED_KEYS or _is_remark(call, name, key):
            has_remark |= key not in _IGNORED_KEYS
            yield from JSON.copy_value(scanner, call.draft())
        else:
            raise MalformedError
        if not (yield from _has_another_member(scanner, call, has_arguments=arguments is not None)):
            break

    if arguments is None and has_remark:  # That may have been the arguments, under another key.
        raise MalformedError
    if not call.name:
        may_be_data = arguments is None or _describes_tool(call, name, arguments)
        if may_be_data and not call.is_marked:
            raise MalformedError
        call.begin(name)


def _is_remark(call: Call, name: str, key: str) -> bool:
    """Returns whether a further member can be left out. It may not be a misplaced argument."""
    is_repeated = key == "name" or key in _ARGUMENT_KEYS
    return call.is_marked and not is_repeated and not lists_argument(call.schemas.get(name), key)


def _has_another_member(scanner: Scanner, call: Call, *, has_arguments: bool) -> Reading[bool]:
    """Reads the comma or the brace after a member. After the arguments, the brace may be absent."""
    end = scanner.position
    has_comma = yield from scanner.accept_after_blanks(",")
    yield from scanner.blanks()
    if has_comma and (yield from scanner.peek()) == '"':
        return True
    if (has_arguments or not has_comma) and (yield from scanner.accept("}")):
        yield from scanner.take(EXTRA_BRACES)
        yield from call.expect_no_remainder(scanner)
        return False
    if not has_arguments:
        raise MalformedError
    if not (yield from scanner.looking_at("]", ";", "{")):
        yield from call.expect_end(scanner)
    scanner.rewind(end)
    return False


def _are_surely_arguments(scanner: Scanner, call: Call, name: str) -> Reading[bool]:
    """Looks at the first key, since a tool's description also has a name and "parameters"."""
    start = scanner.position
    is_sure = bool((yield from scanner.accept("{")))
    if is_sure and not call.is_marked:
        yield from scanner.blanks()
        first = yield from scanner.accept("}", *(f'"{key}"' for key in _SCHEMA_KEYWORDS))
        if first:
            yield from scanner.accept_after_blanks(":")
            is_schema = yield from scanner.accept_after_blanks('"object"')
            is_sure = not is_schema and lists_argument(call.schemas.get(name), first.strip('"'))
    scanner.rewind(start)
    return is_sure


def _describes_tool(call: Call, name: str, keys: set[str]) -> bool:
    schema = call.schemas.get(name)
    return any(key in keys and not lists_argument(schema, key) for key in ("type", "properties"))


def _read_arguments(scanner: Scanner, call: Call) -> Reading[set[str]]:
    if (yield from scanner.accept("{")):
        return (yield from JSON.copy_arguments(scanner, call))
    if call.is_marked and (yield from scanner.accept(*_NO_ARGUMENTS)):
        return set()
    # Some models put the arguments in a string, as OpenAI's API does.
    start = scanner.position
    text = yield from JSON.read_string(scanner, call)
    inner = Scanner.of(text.strip())
    draft = call.draft()
    try:
        yield from inner.expect("{")
        keys = yield from JSON.copy_arguments(inner, draft)
    except MalformedError:
        raise MalformedError(since=start) from None
    if (yield from inner.peek()):
        raise MalformedError(since=start)
    call.write(draft.written)
    return keys


HERMES = ToolFormat(
    read_call=read_json_call,
    openers=("<tool_call>",),
    closer="</tool_call>",
    list_element=JSON_CALL,
    stray_start='{"name"',
)
LLAMA3 = ToolFormat(
    read_call=read_json_call,
    openers=("<|python_tag|>",),
    list_element=JSON_CALL,
    bare_starts=("{", "["),
)
PHI4_MINI = ToolFormat(
    read_call=read_json_call,
    openers=("functools[", "<|tool_call|>"),
    closer="<|/tool_call|>",
    list_element=JSON_CALL,
    bare_starts=("{", "["),
)
