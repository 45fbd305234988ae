"""A worker: an engine, and the real parts that move its KV. Every worker sends and receives."""

from collections import deque
from functools import partial

from kvrelay.engine.batch import NO_TOKEN, StepResults
from kvrelay.engine.queue_policy import QueuePolicy, ShortestPromptFirst
from kvrelay.kvtransfer.fetcher import Fetcher, Outcome
from kvrelay.kvtransfer.receiver import Receiver
from kvrelay.kvtransfer.sender import FetchHandoff, Sender
from support.simulator.engine import Engine
from support.simulator.model import LeakError
from support.simulator.network import Link, Transfer
from support.simulator.storage import Storage
from support.stepping import each_output


class Worker(Engine):
    """Its role decides only its queue policy, and what the router sends it."""

    def __init__(self, world, name, role, arithmetic, folder):
        queue_policy = ShortestPromptFirst() if role == "prefill" else QueuePolicy()
        super().__init__(world, name, arithmetic, queue_policy)
        self.role = role
        self.folder = folder
        self.alive = True
        self.frozen = False
        self.draining = False
        self.fences = world.rng.random() < (0.7 if world.beyond_pool else 0.5)
        self.open = set()  # It generates the replies of these requests.
        self.commands = deque()
        self._command_pace = world.rng.choice([3, 0.5])

        self.storage = Storage(self, folder) if world.beyond_pool else None
        self.sending = Sending(self)
        self.receiving = Receiving(self)
        self.fetching = Fetching(self)
        self.sender = Sender(self.scheduler, self.sending)
        self.receiver = Receiver(self.scheduler, self.receiving, drain_timeout_s=5)
        self.fetcher = Fetcher(
            name, self.scheduler, self.receiver, self.fetching, can_fence=self.fences
        )

        self._open_loads = []  # Each is its sequence, or None if it is for a peer, and its pages.
        loads = self.scheduler.cache.loads
        loads.begin = partial(self._begin_loads, loads.begin)

    def moves(self):
        yield from super().moves()
        if self.commands:
            yield self._command_pace, self._obey
        if self.storage:
            yield from self.storage.moves()
        yield from self.fetching.moves()

    def _obey(self):
        self.handle(self.commands.popleft())

    def handle(self, action, *arguments):
        action(*arguments)
        self.changed()

    def changed(self):
        self.is_idle = False
        if self.storage:
            self.storage.tiers.advance()
        self.fetcher.decline_unneeded()
        self.receiver.grant_pending()
        self.sender.ask_ahead()
        for request_id in self.scheduler.paused.take_settled():
            self.world.router.on_paused(request_id)

    def tick(self, now_s):
        """Time alone wakes the scheduler only where it does in a real worker."""
        num_waiting = len(self.scheduler.waiting)
        self.receiver.tick(now_s)
        if self.receiver.handoffs or len(self.scheduler.waiting) < num_waiting:
            self.changed()
        if self.storage:
            # Without faults no call of the disk is late, so nothing can rely on being given up.
            self.storage.tiers.tick(now_s if self.world.faults.were_on else 0.0)
            if self.storage.disk:
                self.changed()

    def complete(self, batch, results):
        only_sends = self.role == "prefill" and all(each.sequence.is_sent for each in batch)
        if only_sends and self.world.faults.strikes(0.04):
            results = StepResults([NO_TOKEN] * batch.num_rows)
        outputs = each_output(self.scheduler.complete(batch, results))
        assert not (only_sends and outputs), "the sender takes every output"
        for output in outputs:
            self.receiving.deliver(output)

    # The router and its commands call these.

    def pages_held_of(self, request):
        cache = self.scheduler.cache
        block_hashes = cache.block_hasher(request).extend(request.prompt)
        holdings = cache.loads.holdings(0, None)
        return sum(any(each in held for held in holdings) for each in block_hashes)

    def generate(self, request):
        self.open.add(request.id)
        self.scheduler.add(request)

    def send_prompt(self, request, target):
        self.sending.connect(target)
        self.sender.submit(request, target.name)
        if request.id in self.scheduler.paused:
            self.sending.given_away.add(request.id)

    def cancel(self, request_id):
        if request_id in self.open:
            self.world.counts["cancelled while loading"] += request_id in self.scheduler.loading
            self.open.remove(request_id)
            self.scheduler.cancel(request_id)
            self.receiver.cancel(request_id)

    def begin_purge(self, must_drop):
        """An audit has found a mismatch somewhere."""
        self.scheduler.cache.loads.is_paused = True
        if must_drop:
            self.drop_all()

    def end_purge(self):
        self.scheduler.cache.loads.is_paused = False

    def drop_all(self):
        self.world.counts["drops under a load"] += self.is_loading
        self.memory.mark_as_dropped()
        self.storage.mark_as_dropped()
        self.scheduler.cache.drop_all()
        self.memory.check_cached_pages()

    # The checks call these. Pages are given as (group, page).

    @property
    def is_loading(self):
        return bool(self._open_loads)

    @property
    def is_loading_for_peer(self):
        return any(sequence is None for sequence, _ in self._open_loads)

    @property
    def is_quiet(self):
        has_jobs = self.storage and self.storage.is_busy
        has_handoffs = self.sender.handoffs or self.receiver.handoffs
        return not (self.steps or self.commands or has_handoffs or has_jobs)

    def pages_in_reach_of_copies(self):
        pages = self.storage.pages_being_copied() if self.storage else set()
        for transfer in self.world.transfers:
            pages.update((ref.group, ref.page) for ref in transfer.pages_in_reach(self))
        return pages

    def pages_of_transfers(self):
        refs = [ref for handoff in self.receiver.handoffs.values() for ref in handoff.granted]
        refs += [ref for _, pages in self._open_loads for ref in pages.values()]
        return {(ref.group, ref.page) for ref in refs} | self.pages_in_reach_of_copies()

    def check_at_rest(self):
        scheduler = self.scheduler
        counts = scheduler.cache.counts()
        assert not (scheduler.running or scheduler.loading or scheduler.waiting or scheduler.paused)
        assert not any(connector.receiving() for connector in scheduler.connectors)
        assert not (self.fetcher.fetches or self.fetching.open or self._open_loads)
        if counts.free + counts.cached != counts.total or counts.quarantined:
            raise LeakError(f"{self.name} ends with {counts}")
        self.memory.check_cached_pages()
        if self.storage:
            self.storage.check_at_rest()

    def _begin_loads(self, begin, pages, sequence, on_end):
        def ended(is_whole):
            self._open_loads.remove((sequence, pages))
            if sequence is None and is_whole:
                groups = [key.group for key in pages]
                self.world.count_direction("lent from a lower tier", self, groups)
            self.world.counts["loads that failed"] += not is_whole
            on_end(is_whole)

        self._open_loads.append((sequence, pages))
        begin(pages, sequence, ended)


class Sending:
    """This is SenderIo."""

    def __init__(self, worker):
        self.links = {}  # They are keyed by the receiver's name.
        self.given_away = set()  # These requests go on from the pages of paused ones.
        self.needs_restart = False  # It has failed a write to a worker that cannot fence.
        self._worker = worker
        self._world = worker.world

    def connect(self, target):
        if target.name not in self.links:
            self.links[target.name] = Link(self._worker, target)
            self._world.links.append(self.links[target.name])

    def send(self, target, message):
        if (link := self.links.get(target)) and not link.broken:
            link.to_receiver.append(message)

    def write(self, write):
        is_fetch = isinstance(self._worker.sender.handoffs[write.request_id], FetchHandoff)
        self._world.transfers.append(Transfer(write, self.links[write.target], is_fetch))

    def done(self, request_id, committed):
        if committed and request_id in self.given_away:
            groups = range(len(self._world.groups))
            self._world.count_direction("given away", self._worker, groups)
        self._world.router.on_done(request_id, committed)


class Receiving:
    """This is ReceiverIo."""

    def __init__(self, worker):
        self.links = {}  # They are keyed by the sender's name.
        self._worker = worker

    def send(self, writer, message):
        if link := self.links.get(writer):
            link.to_sender.append(message)

    def deliver(self, output):
        assert output.request_id in self._worker.open
        if output.finish:
            self._worker.open.remove(output.request_id)
        self._worker.world.router.on_output(output)

    def abandon(self, request_id):
        self._worker.open.remove(request_id)
        self._worker.world.router.on_abandoned(request_id)

    def quarantined(self, writer, epoch):
        if self._worker.fences and (link := self.links.get(writer)) and link.epoch == epoch:
            link.distrusted = True


class Fetching:
    """This is FetcherIo."""

    def __init__(self, worker):
        self.open = {}  # These fetches have not ended. They are keyed by their ids.
        self._worker = worker
        self._world = worker.world

    def moves(self):
        """Without faults there is no deadline, so no fetch can rely on one to end."""
        if self._world.faults.were_on:
            for fetch_id in self.open:
                yield 0.04, partial(self._worker.handle, self._worker.fetcher.give_up, fetch_id)

    def is_worth_asking(self, holder):
        return True

    def ask(self, fetch):
        self.open[fetch.id] = fetch
        holder = self._world.every_worker[fetch.holder.id]
        block_hashes = tuple(fetch.block_hashes)

        def at_holder():
            holder.sending.connect(self._worker)
            holder.sender.offer(fetch.id, self._worker.name, block_hashes)

        if not self._world.faults.strikes(0.02):
            holder.commands.append(at_holder)

    def pages_granted(self, fetch):
        holder = self._world.every_worker[fetch.holder.id]
        self._world.counts["fetches from each other"] += any(
            other.load and other.holder.id == self._worker.name
            for other in holder.fetching.open.values()
        )

    def ended(self, fetch, outcome):
        del self.open[fetch.id]
        counts = self._world.counts
        holder = self._world.every_worker[fetch.holder.id]
        groups = [key.group for key in fetch.granted[: fetch.num_filled]]
        self._world.count_direction(f"{self._worker.role} from {holder.role}", self._worker, groups)
        if outcome is Outcome.DELIVERED:
            counts["fetches that were cut short"] += fetch.num_filled < len(fetch.granted)
        elif fetch.granted:
            counts["fetches whose holder died"] += not holder.alive
            counts["fetches whose holder froze"] += holder.frozen
