"""The receiving end of all staged links. It runs on the event loop of rank 0."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from typing import NamedTuple

from kvrelay.kvtransfer.staging import messages
from kvrelay.kvtransfer.staging.fragments import Fragment
from kvrelay.kvtransfer.staging.slots import Claim, Slots

Reply = Callable[[messages.ToSender], None]


class _Loan(NamedTuple):
    request_id: str
    claim: Claim


class SlotLender:
    """Lends slots to senders, and copies what they have written into the pools."""

    def __init__(
        self,
        slots: Slots,
        scatter: Callable[[int, Fragment], Awaitable[object]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        """`scatter` copies a slot into the pools on every rank."""
        self._slots = slots
        self._scatter = scatter
        self._tasks = tasks
        # These are not filled yet, and some still wait for a slot. The key is (epoch, number).
        self._loans: dict[tuple[int, int], _Loan] = {}
        self._copies: set[asyncio.Task[None]] = set()

    def receive(self, epoch: int, message: messages.ToReceiver, reply: Reply) -> None:
        """Handles a message from a link that has not ended. `reply` sends on that link."""
        number = message.number
        if isinstance(message, messages.Borrow):
            claim = self._slots.claim(epoch, lambda slot: reply(messages.Loan(number, slot)))
            self._loans[epoch, number] = _Loan(message.request_id, claim)
        else:
            loan = self._loans.pop((epoch, number))
            copy = self._tasks.create_task(self._store(loan.claim, message, reply))
            self._copies.add(copy)
            copy.add_done_callback(self._copies.remove)

    def link_ended(self, epoch: int) -> None:
        """Lends nothing more to a link. What it has been lent, its writer may still write to."""
        for key, loan in list(self._loans.items()):
            if loan.claim.peer == epoch and loan.claim.slot is None:
                self._slots.release(self._loans.pop(key).claim)

    def reclaim(self, open_handoffs: Container[str]) -> None:
        """Frees the slots of handoffs that have closed, since no write of those can still land."""
        for key, loan in list(self._loans.items()):
            if loan.request_id not in open_handoffs:
                self._slots.release(self._loans.pop(key).claim)

    async def finish_copies(self) -> None:
        """Waits for the copies that have begun.

        The sender of a link that has ended cannot hear of their end. So this must come before the
        pages of that link are freed, whether by a fence or by the sender's word on a later link.
        """
        if self._copies:
            await asyncio.wait(self._copies)

    def share_lent_to(self, request_ids: Container[str]) -> float:
        """Returns the share of the buffer that the senders of these handoffs may write to."""
        lent = [loan for loan in self._loans.values() if loan.claim.slot is not None]
        return sum(loan.request_id in request_ids for loan in lent) / self._slots.total

    async def _store(self, claim: Claim, filled: messages.Filled, reply: Reply) -> None:
        assert claim.slot is not None
        await self._scatter(claim.slot, filled.fragment)
        reply(messages.Stored(filled.number))
        self._slots.release(claim)
