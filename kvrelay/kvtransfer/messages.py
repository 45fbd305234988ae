"""What a sender and a receiver say to each other about one handoff.

A handoff is named by its request's id, which is new for each attempt, and by the link that it is
on, which joins one incarnation of each worker. A link delivers in order, until it breaks. Its end
gives up all its handoffs on both sides, so no grant or commit outlives its link.

A fetch is a handoff of cached pages, with an id of its own. It begins with Offer in place of
Reserve, and ends with Delivered in place of Commit.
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
class Offer:
    """The sender has these of the pages that it was asked about, in its pool or in a tier."""

    request_id: str
    positions: tuple[tuple[int, ...], ...]  # For each cache group, these index the block hashes.


@dataclass(frozen=True)
class Grant:
    """The receiver names the pages that it lacks, and where in its pools they go.

    In a fetch, a page's table index is the position of its hash among those that were asked about.
    """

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
class Delivered:
    """Every write of a fetch has landed, and has filled the first pages of the grant."""

    request_id: str
    num_pages: int  # This is fewer than were granted if the sender has lost a page, or has no room.
    mixed: tuple[int, ...] = ()  # Another arithmetic has shaped these entries of the grant.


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


ToReceiver: TypeAlias = Reserve | Offer | Pushed | Commit | Delivered | Drained | Failed
ToSender: TypeAlias = Grant | Abort
