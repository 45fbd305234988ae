"""What the two ends of a staged link say about each fragment.

These messages share the link with those of `kvtransfer.messages`, and keep their order with them.
The sender numbers the fragments of each link.
"""

from dataclasses import dataclass
from typing import TypeAlias

from kvrelay.kvtransfer.staging.fragments import Fragment


@dataclass(frozen=True)
class Borrow:
    """The sender asks for a slot to write a fragment to."""

    request_id: str
    number: int


@dataclass(frozen=True)
class Loan:
    """The receiver names the slot, which is the same on all its ranks."""

    number: int
    slot: int


@dataclass(frozen=True)
class Filled:
    """Every write to the slot has landed. The fragment names the receiver's pages."""

    number: int
    fragment: Fragment


@dataclass(frozen=True)
class Stored:
    """The fragment is in the pools of all the receiver's ranks."""

    number: int


ToReceiver: TypeAlias = Borrow | Filled
ToSender: TypeAlias = Loan | Stored
