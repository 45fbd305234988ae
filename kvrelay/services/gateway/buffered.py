"""The choices of a reply that is not streamed, held in their wire format until all have ended.

A logprob takes about 20 bytes that way. As a parsed message it takes several times as much, and
as a Python dict several times more again.
"""

from collections.abc import Iterator

from kvrelay.proto.v1 import inference_pb2

RouterOutput = inference_pb2.GenerateResponse


class BufferedLogprobs:
    """The entries of one field, over several pieces. Only one piece is parsed at a time."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._pieces: list[bytes] = []
        self._count = 0

    def add(self, piece: RouterOutput, serialized: bytes) -> None:
        if count := len(getattr(piece, self._field)):
            self._pieces.append(serialized)
            self._count += count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[inference_pb2.TokenLogprobs]:
        for serialized in self._pieces:
            yield from getattr(RouterOutput.FromString(serialized), self._field)


class BufferedChoice:
    def __init__(self) -> None:
        self.logprobs = BufferedLogprobs("logprobs")
        self.prompt_logprobs = BufferedLogprobs("prompt_logprobs")
        self._pieces: list[bytes] = []

    def add(self, piece: RouterOutput) -> int:
        """Returns the bytes that it takes."""
        serialized = piece.SerializeToString()
        self._pieces.append(serialized)
        self.logprobs.add(piece, serialized)
        self.prompt_logprobs.add(piece, serialized)
        return len(serialized)

    def merged(self) -> RouterOutput:
        """All of the choice but its logprobs, as one piece."""
        whole = RouterOutput()
        texts = []
        thoughts = []
        for piece in map(RouterOutput.FromString, self._pieces):
            texts.append(piece.text)
            thoughts.append(piece.reasoning)
            piece.ClearField("logprobs")
            piece.ClearField("prompt_logprobs")
            whole.MergeFrom(piece)  # appends the lists, and keeps the latest of the rest
        whole.text = "".join(texts)
        whole.reasoning = "".join(thoughts)
        return whole
