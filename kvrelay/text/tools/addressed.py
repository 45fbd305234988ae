"""The format of a call whose tool is known beforehand, so that the text is only its arguments.

The request may have named the tool, or the header of a message in Harmony.
"""

from kvrelay.text.tools.format import Call, ToolFormat
from kvrelay.text.tools.json_formats import read_json_arguments
from kvrelay.text.tools.scanner import Reading, Scanner


def format_for(tool: str) -> ToolFormat:
    def read_call(scanner: Scanner, call: Call) -> Reading[None]:
        call.begin(tool)
        yield from read_json_arguments(scanner, call)

    return ToolFormat(read_call=read_call, is_forced=True)
