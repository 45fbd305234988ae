"""DeepSeek: a section of calls. V3 and R1 write "function", the separator, the name and fenced
JSON. V3.1 writes the name, the separator and plain JSON.
"""

from kvrelay.text.tools.format import Schemas, ToolCall, ToolFormat, split_section


def _marker(words: str) -> str:
    return f"<\uff5ctool\u2581{words.replace(' ', chr(0x2581))}\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_marker, ("call begin", "sep", "call end"))


def _parse(text: str, schemas: Schemas) -> list[ToolCall]:
    calls = []
    for head, arguments in split_section(text, _BEGIN, _END, r"(?=```|\{)"):
        before, separator, after = head.partition(_SEPARATOR)
        if not separator:
            raise ValueError("no separator")
        calls.append(ToolCall(after.strip() or before.strip(), arguments))
    return calls


FORMAT = ToolFormat(
    _marker("calls begin"), _marker("calls end"), _parse, inner_markers=(_BEGIN, _SEPARATOR, _END)
)
