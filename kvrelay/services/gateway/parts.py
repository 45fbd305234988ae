"""Reads a router's outputs as ordered parts: reasoning, text, and the stages of tool calls."""

from collections.abc import Sequence

from kvrelay.proto.v1.inference_pb2 import GenerateResponse, ReplyPart

# This follows the arguments of a broken call. Some clients, such as LangChain, close the open
# strings and brackets of a call and run it. With this ending no parser can: its brackets do not
# match whether or not a string is open, and the space ends an escape that was cut off.
BROKEN_CALL_ENDING = ' {]"{]'


def parts_of(output: GenerateResponse) -> Sequence[ReplyPart]:
    """Returns the parts of an output, for a request that has `return_parts`.

    A delta from the feed has plain `reasoning` and `text` instead, which count in that order.
    """
    if output.parts:
        return output.parts
    parts = []
    if output.reasoning:
        parts.append(ReplyPart(reasoning=output.reasoning))
    if output.text:
        parts.append(ReplyPart(text=output.text))
    return parts
