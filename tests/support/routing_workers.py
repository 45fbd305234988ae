"""The routing simulator's workers, which follow worker.proto but compute nothing."""

import math
import zlib
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial

from kvrelay.directory.index import SHORT_HASH_BYTES, Tier
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.engine.request import Finish
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.handovers import begin_drain
from kvrelay.services.router.routing.worker_state import ModelSettings, WorkerState
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION

POISON = 999  # A prompt with this token kills the decode worker that runs it.


class InvariantError(AssertionError):
    """The router has done something that it must never do."""


def require(holds, text):
    if not holds:
        raise InvariantError(text)


def next_token(weights, tokens):
    return zlib.crc32(repr((weights, tokens)).encode()) % 500


@dataclass(frozen=True)
class WorkerConfig:
    """What an operator starts a worker with."""

    role: str = "decode"
    weights: str = "first"
    names: tuple = ("model",)
    template: int = 0
    pool_size: int = 45
    arithmetic: str = "avx2"
    protocol: str = PROTOCOL_VERSION
    is_listed: bool = False
    transfers_kv: bool = True
    cache_pages: int = 2
    has_tiers: bool = False
    is_full: bool = False  # It reports room, but grants no page to a handover.


class FakeCache:
    """A pool that evicts into tiers without limit, and tells the directory of that late."""

    def __init__(self, worker):
        self.unpublished = deque()
        self._worker = worker
        self._pool = OrderedDict()
        self._in_tiers = {}
        if worker.config.has_tiers and worker.world.has_directory:
            for tier in Tier:
                worker.world.tier_index.begin_listing(worker.id, tier)

    def held_tokens(self, tokens):
        pages = 0
        for block_hash in self._hashes(tokens):
            if block_hash not in self._pool and block_hash not in self._in_tiers:
                break
            pages += 1
        return pages * PAGE_TOKENS

    def add(self, tokens):
        world = self._worker.world
        for block_hash in reversed(self._hashes(tokens)):
            self._pool[block_hash] = None
            self._pool.move_to_end(block_hash)
            self._publish(world.pool_index.add, [block_hash])
        while len(self._pool) > self._worker.config.cache_pages:
            block_hash, _ = self._pool.popitem(last=False)
            if self._worker.config.has_tiers:
                tier = self._in_tiers.setdefault(block_hash, world.rng.choice(list(Tier)))
                self._publish(world.tier_index.add, tier, block_hash[:SHORT_HASH_BYTES])
            self._publish(world.pool_index.remove, [block_hash])

    def publish_all(self):
        while self.unpublished:
            self.unpublished.popleft()()

    def _publish(self, change, *arguments):
        if self._worker.world.has_directory:
            self.unpublished.append(partial(change, self._worker.id, *arguments))

    def _hashes(self, tokens):
        """A sequence's last token has no KV yet."""
        return BlockHasher(self._worker.identity, "", PAGE_TOKENS).extend(tokens[:-1])


class FakeWorker(WorkerState):
    """Queues its commands and its reports, so that the simulator decides when each arrives."""

    def __init__(self, world, name, config):
        super().__init__(
            id=name,
            max_tokens=config.pool_size,
            cache_pages=config.cache_pages,
            tier_pages=1000 if config.has_tiers else 0,
            transfers_kv=config.transfers_kv,
            arithmetic=config.arithmetic,
            role=config.role,
            fingerprint={"protocol": config.protocol, "weights": config.weights},
            settings=ModelSettings(config.names, repr((config.names, config.template))),
            is_listed=config.is_listed,
        )
        self.world = world
        self.config = config
        self.cache = FakeCache(self)
        self.alive = True
        self.is_leaving = False  # It will exit when idle, whether or not the router has heard so.
        self.is_exiting = False  # It has once had no request left, and will wait for no new one.
        self.commands = deque()
        self.reports = deque()
        # For each attempt, these three hold its tokens and its final length.
        self.awaiting_prefill = {}
        self.running = {}
        self.paused = {}
        self.send_heartbeat()

    @property
    def open_requests(self):
        return len(self.awaiting_prefill) + len(self.running) + len(self.paused)

    def actions(self):
        """Yields what could happen next, as pairs of a relative likelihood and a function."""
        if self.alive and self.commands:
            yield 3, lambda: self.commands.popleft()()
        if self.alive and self.running:
            yield 4, self._step
        if self.alive and self.cache.unpublished:
            yield 0.3, self.cache.publish_all
        if self.alive and self.is_exiting:
            yield 0.5, lambda: self.world.kill(self)
        elif self.alive and self.is_leaving and not self.open_requests:
            yield 6, self._stop_waiting
        if self.reports:
            yield 4, lambda: self.reports.popleft()()

    def report(self, attempt_id, handle):
        def arrive():
            if request := self.world.dispatcher.request_of(attempt_id):
                handle(request)

        self.reports.append(arrive)

    def send_heartbeat(self):
        self.room_tokens = self.max_tokens
        self.room_requests = max(0, 12 - self.open_requests)

    def drain(self):
        """Exits once it has no request left, however long that takes."""
        self.is_leaving = True
        self.reports.append(lambda: self.announce_drain(grace_s=math.inf))
        if not self.open_requests:
            self._stop_waiting()

    def announce_drain(self, grace_s):
        begin_drain(self, self.world.now_s, grace_s)
        self.world.dispatcher.on_workers_changed()

    def _stop_waiting(self):
        self.is_exiting = True

    # The router's commands. Each `attempt` is a copy from when the command was sent.

    def decode(self, attempt, client, tokens, final_length):
        dispatcher = self.world.dispatcher
        lacking_tokens = len(tokens) - self.cache.held_tokens(tokens)
        if attempt.prefill and lacking_tokens > attempt.max_local_prefill:
            self.awaiting_prefill[attempt.id] = (tokens, final_length)
            self.report(attempt.id, dispatcher.on_decode_ready)
            return
        if attempt.prefill:
            self.report(attempt.id, dispatcher.on_prefill_released)
        self._compute(attempt, client, tokens, attempt.decode_holders)
        self.running[attempt.id] = (tokens, final_length)

    def prefill(self, attempt, client):
        dispatcher = self.world.dispatcher
        target = attempt.decode
        if attempt.replaces and target.config.is_full:
            return
        sequence = target.awaiting_prefill.get(attempt.id)
        if sequence and self.world.rng.random() < self.world.handoff_success_rate:
            tokens, _ = sequence
            self._compute(attempt, client, tokens, attempt.prefill_holders)
            target.running[attempt.id] = target.awaiting_prefill.pop(attempt.id)
            target.cache.add(tokens)
            self.report(attempt.id, dispatcher.on_prefill_released)
        else:
            self.report(attempt.id, dispatcher.on_handoff_failed)

    def pause(self, attempt_id):
        if sequence := self.running.pop(attempt_id, None):
            self.paused[attempt_id] = sequence
            self.report(attempt_id, self.world.dispatcher.on_paused)

    def cancel(self, attempt_id):
        self.awaiting_prefill.pop(attempt_id, None)
        self.running.pop(attempt_id, None)
        self.paused.pop(attempt_id, None)

    def _compute(self, attempt, client, tokens, holders):
        if attempt.replaces:
            paused_tokens, _ = self.paused.get(attempt.replaces, (None, 0))
            require(paused_tokens == tokens, "A stream went on from the KV of other tokens.")
            return
        held_tokens = self.cache.held_tokens(tokens)
        holder = holders.best and holders.best.worker
        if holder and holder.alive and holder.cache.held_tokens(tokens) > held_tokens:
            held_tokens = holder.cache.held_tokens(tokens)
            self.world.counts[f"{self.role} fetched from {holder.role}"] += 1
        require(held_tokens >= client.known_tokens, "An earlier turn was computed again.")
        self.cache.add([*tokens, next_token(self.config.weights, tokens)])

    def _step(self):
        if any(POISON in tokens for tokens, _ in self.running.values()):
            self.world.crash_and_restart(self)
            return
        for attempt_id, (tokens, final_length) in list(self.running.items()):
            token = next_token(self.config.weights, tokens)
            tokens.append(token)
            if len(tokens) % PAGE_TOKENS == 1:
                self.cache.add(tokens)
            finish = Finish.LENGTH if len(tokens) == final_length else None
            if finish:
                del self.running[attempt_id]
            self.report(attempt_id, self.world.token_handler(token, finish))
