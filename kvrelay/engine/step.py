"""What the scheduler asks of the runner."""

from dataclasses import dataclass
from typing import TypeAlias

from kvrelay.engine.request import Sampling


@dataclass(frozen=True)
class Draw:
    """All that decides a token, besides the logits."""

    sampling: Sampling
    prompt_length: int
    position: int
    history: tuple[int, ...]  # every earlier token if there are penalties, else empty


@dataclass(frozen=True)
class Chunk:
    """The tokens of one request that a step computes."""

    request_id: str
    start: int
    tokens: tuple[int, ...]
    tables: tuple[tuple[int, ...], ...]  # for each cache group, the request's pages in order
    draw: Draw | None  # set when the chunk reaches the request's last token

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def samples(self) -> bool:
        return self.draw is not None


Plan: TypeAlias = tuple[Chunk, ...]
