"""Buffers the choices of a reply that is not streamed, until all of them have finished.

They are kept in protobuf's wire format, where a logprob takes about 20 bytes. As a parsed message
it takes several times as much, and as a Python dict several times more again.
"""

from collections.abc import Iterator

from kvrelay.proto.v1.inference_pb2 import GenerateResponse, TokenLogprobs, Usage


class BufferedLogprobs:
    """The entries of one logprobs field over several outputs, which are parsed one at a time."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._serialized_outputs: list[bytes] = []
        self._count = 0

    def add(self, output: GenerateResponse, serialized: bytes) -> None:
        count = len(getattr(output, self._field))
        if count:
            self._serialized_outputs.append(serialized)
            self._count += count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for serialized in self._serialized_outputs:
            yield from getattr(GenerateResponse.FromString(serialized), self._field)


class BufferedChoice:
    """All the outputs of one choice."""

    def __init__(self) -> None:
        self.logprobs = BufferedLogprobs("logprobs")
        self.prompt_logprobs = BufferedLogprobs("prompt_logprobs")
        self._serialized_outputs: list[bytes] = []

    def add(self, output: GenerateResponse) -> int:
        """Keeps an output, and returns the bytes that it takes."""
        serialized = output.SerializeToString()
        self._serialized_outputs.append(serialized)
        self.logprobs.add(output, serialized)
        self.prompt_logprobs.add(output, serialized)
        return len(serialized)

    def merged(self) -> GenerateResponse:
        """Returns the whole choice as one output, without its logprobs."""
        whole = GenerateResponse()
        text_parts = []
        reasoning_parts = []
        for output in map(GenerateResponse.FromString, self._serialized_outputs):
            text_parts.append(output.text)
            reasoning_parts.append(output.reasoning)
            output.ClearField("logprobs")
            output.ClearField("prompt_logprobs")
            whole.MergeFrom(output)  # This appends to repeated fields, and overwrites the others.
        whole.text = "".join(text_parts)
        whole.reasoning = "".join(reasoning_parts)
        return whole


def copy_usage(output: GenerateResponse) -> Usage:
    """Returns a copy, because a field of a message keeps the whole message in memory."""
    usage = Usage()
    usage.CopyFrom(output.usage)
    return usage
