"""What a sender and a receiver say to each other about one handoff.

A handoff is named by its request's id, which is new for each attempt, and by the link that it is
on, which joins one incarnation of each worker. A link delivers in order, until it breaks. Its end
gives up all its handoffs on both sides, so no grant or commit outlives its link.
"""

from dataclasses import dataclass
from typing import TypeAlias

from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.request import Token


@dataclass(frozen=True)
class Reserve:
    """The sender is about to compute this request, and asks for pages to write to."""

    request_id: str


@dataclass(frozen=True)
class Grant:
    """The receiver names the pages that it lacks, and where in its pools they go."""

    request_id: str
    pages: tuple[PageRef, ...]


@dataclass(frozen=True)
class Pushed:
    """One write has landed. This is only counted, because no page is read before the commit."""

    request_id: str
    size_bytes: int


@dataclass(frozen=True)
class Commit:
    """Every write has landed, and this is the reply's first token."""

    request_id: str
    token: Token
    cached_tokens: int
    is_mixed: bool = False  # Another arithmetic than the sender's has shaped some of the KV.


@dataclass(frozen=True)
class Abort:
    """The receiver does not want the pages. The sender answers Drained once that is true."""

    request_id: str


@dataclass(frozen=True)
class Drained:
    """The sender has given up, and no write of this handoff can still land."""

    request_id: str


@dataclass(frozen=True)
class Failed:
    """A write ended in an error, so its bytes may still land at any time."""

    request_id: str


ToReceiver: TypeAlias = Reserve | Pushed | Commit | Drained | Failed
ToSender: TypeAlias = Grant | Abort
