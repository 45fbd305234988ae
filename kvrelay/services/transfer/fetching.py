"""Connects the fetcher to the holders, and decides how long a request waits for one."""

import asyncio
import logging
import time
from dataclasses import dataclass

import grpc

from kvrelay.engine.request import Holder
from kvrelay.kvtransfer.fetcher import Fetch, Fetcher, Outcome
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.telemetry.rates import TransferRate
from kvrelay.services.transfer.receiving import ReceivingComponent
from kvrelay.services.worker.component import Component
from kvrelay.services.worker.worker import Worker

# A holder has these shares of the hang timeout to answer, with and without a link that is open.
_ANSWER_SHARE = 1 / 8
_FIRST_ANSWER_SHARE = 1 / 4
# The measured rate is the best of late, and a holder may have to read its disk first.
_SLOWDOWN_ALLOWED = 8
_UNMEASURED_BYTES_PER_S = 400e6

logger = logging.getLogger(__name__)


@dataclass
class _Wait:
    """A fetch waits for its holder's offer, and later for the pages."""

    began_at_s: float
    deadline: asyncio.TimerHandle
    transfer_s: float  # Its granted pages alone should take this long.
    reason: str = "its link ended, or a write failed"  # This is logged if the fetch fails.


class FetchingComponent(Component):
    """Fetches the prefix of each prompt that is computed here, if its request names a holder."""

    def __init__(self, worker: Worker, address: str, receiving: ReceivingComponent) -> None:
        """Holders open their links to `address`, where `receiving` serves them."""
        self._worker = worker
        self._address = address
        self._receiving = receiving
        self._fetcher = Fetcher(
            worker.id,
            worker.engine.scheduler,
            receiving.receiver,
            io=self,
            can_fence=receiving.can_fence,
        )
        self._waits: dict[Fetch, _Wait] = {}
        self._skipped_until_s: dict[str, float] = {}  # This is keyed by the holder's id.
        self._rate = TransferRate()
        self._failures = 0

    # The worker calls these.

    def advance_handoffs(self) -> None:
        self._fetcher.decline_unneeded()

    def tick(self, now_s: float) -> None:
        for holder_id, until_s in list(self._skipped_until_s.items()):
            if until_s < time.monotonic():
                del self._skipped_until_s[holder_id]

    def describe(self, status: inference_pb2.WorkerInfo) -> None:
        peer = status.tiers["peer"]
        peer.hits = self._fetcher.hit_pages
        peer.bytes_read = self._receiving.receiver.bytes_fetched
        peer.failures = self._failures

    def add_rates(self, rates: worker_pb2.Rates) -> None:
        rates.from_peers = self._rate.per_second()

    # The fetcher calls these, as its FetcherIo.

    def is_worth_asking(self, holder: Holder) -> bool:
        return holder.id != self._worker.id and holder.id not in self._skipped_until_s

    def ask(self, fetch: Fetch) -> None:
        is_linked = self._receiving.is_linked(fetch.holder.id)
        share = _ANSWER_SHARE if is_linked else _FIRST_ANSWER_SHARE
        patience_s = share * self._worker.hang_timeout_s
        self._wait(fetch, patience_s)
        self._worker.tasks.create_task(self._call_holder(fetch, patience_s))

    def pages_granted(self, fetch: Fetch) -> None:
        # A holder serves this worker's fetches one after another.
        ahead_s = sum(
            wait.transfer_s
            for other, wait in self._waits.items()
            if other.holder.id == fetch.holder.id
        )
        transfer_s = self._expected_s(fetch)
        answer_s = _ANSWER_SHARE * self._worker.hang_timeout_s
        self._waits[fetch].deadline.cancel()
        self._wait(fetch, answer_s + _SLOWDOWN_ALLOWED * (ahead_s + transfer_s), transfer_s)

    def ended(self, fetch: Fetch, outcome: Outcome) -> None:
        wait = self._waits.pop(fetch)
        wait.deadline.cancel()
        if outcome is Outcome.FAILED:
            self._failures += 1
            self._skip(fetch.holder, wait.reason)
        elif fetch.num_filled < len(fetch.granted):
            self._failures += 1  # The holder is well, but has lost a page or has no room.
        elif fetch.granted:
            self._rate.add(self._tokens_of(fetch), time.monotonic() - wait.began_at_s)

    # These are the component's own steps.

    async def _call_holder(self, fetch: Fetch, timeout_s: float) -> None:
        request = worker_pb2.FetchRequest(
            fetch_id=fetch.id,
            holder_id=fetch.holder.id,
            fetcher_id=self._worker.id,
            fetcher_address=self._address,
            block_hashes=fetch.block_hashes,
        )
        try:
            async with open_channel(fetch.holder.address) as channel:
                await worker_pb2_grpc.LendingStub(channel).Fetch(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            if fetch.offered is None:
                self._give_up(fetch, error.details() or error.code().name)

    def _wait(self, fetch: Fetch, patience_s: float, transfer_s: float = 0.0) -> None:
        deadline = asyncio.get_running_loop().call_later(
            patience_s, self._check_late, fetch, patience_s
        )
        self._waits[fetch] = _Wait(time.monotonic(), deadline, transfer_s)

    def _check_late(self, fetch: Fetch, patience_s: float) -> None:
        waits_for_its_turn = fetch.offered is not None and not fetch.granted
        if not waits_for_its_turn:
            self._give_up(fetch, f"it took over {patience_s:.2g} s")

    def _give_up(self, fetch: Fetch, reason: str) -> None:
        if wait := self._waits.get(fetch):
            wait.reason = reason
            self._fetcher.give_up(fetch.id)
            self._worker.changed()

    def _skip(self, holder: Holder, reason: str) -> None:
        if holder.id not in self._skipped_until_s:
            logger.warning("A fetch from %s failed, so its KV is computed: %s", holder.id, reason)
        self._skipped_until_s[holder.id] = time.monotonic() + self._worker.hang_timeout_s

    def _expected_s(self, fetch: Fetch) -> float:
        if tokens_per_s := self._rate.per_second():
            return self._tokens_of(fetch) / tokens_per_s
        heads_by_page = (self._worker.engine.heads[key.group] for key in fetch.granted)
        size_bytes = sum(heads.total * heads.size_bytes for heads in heads_by_page)
        return size_bytes / _UNMEASURED_BYTES_PER_S

    def _tokens_of(self, fetch: Fetch) -> int:
        """Returns by how many tokens the granted pages lengthen the prefix hit."""
        last_position = fetch.block_hashes.index(fetch.granted[-1].block_hash)
        return (last_position + 1) * self._worker.engine.scheduler.cache.page_tokens
