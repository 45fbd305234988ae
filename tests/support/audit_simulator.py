"""The real auditor, among fake workers whose pages and hardware go bad.

A page is right or wrong. Pages spread by fetches and through folders that hosts share, at any
moment at which a worker is not paused. Commands and answers arrive late.
"""

import itertools
import random
from collections import Counter, deque

from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.services.router.routing.audits.auditor import MAX_REPLAYS_PER_WORKER, Auditor, Picker
from kvrelay.services.router.routing.audits.evidence import Evidence, PagePlace
from kvrelay.services.router.routing.audits.purges import Order
from kvrelay.services.router.routing.holdings import RecentPlacements
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.routing.requests import Attempt, InFlightRequest, ParentRequest
from kvrelay.services.router.routing.worker_state import ModelSettings, WorkerState
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION

SETTINGS = ModelSettings(("model",), "")
REPLY_TOKENS = 3
PROMPT_TOKENS = PAGE_TOKENS + 1
_MAX_ACTIONS = 100_000


class FakeWorker(WorkerState):
    def __init__(self, world, name, folder, *, role="decode", **state):
        defaults = {"max_tokens": 100, "arithmetic": "avx2", "is_exact": True}
        super().__init__(
            id=name,
            role=role,
            fingerprint={"protocol": PROTOCOL_VERSION},
            settings=SETTINGS,
            cache_pages=8,
            **defaults | state,
        )
        self.world = world
        self.folder = folder
        self.pages = {}  # This and the folder map a block hash to whether its page is wrong.
        self.is_broken = False  # It computes wrong bits, always the same ones.
        self.flips_in_replays = 0  # So many of its next replays go wrong.
        self.stores_pages = True
        self.pauses = set()
        self.commands = deque()
        self.reports = deque()
        self.replays = {}

    def evidence(self, *, has_wrong_page=False):
        bits = hash((self.arithmetic, self.is_broken and self.id))
        page = hash((self.arithmetic, has_wrong_page))
        return Evidence([7] * REPLY_TOKENS, [bits] * REPLY_TOKENS, {PagePlace(0, 16): page})

    def send_evidence(self, run_id, evidence):
        self.reports.append(lambda: self.world.auditor.on_evidence(self, run_id, evidence))

    def finish_replay(self):
        run_id = self.world.rng.choice(list(self.replays))
        if self.replays.pop(run_id) == "kills":
            self.world.counts["killed by a replay"] += 1
            self.world.lose(self)
        else:
            self.send_evidence(run_id, self.evidence(has_wrong_page=self.flips_in_replays > 0))
            self.flips_in_replays -= 1

    def purge(self, purge_id, order, block_hashes):
        self.pauses.add(purge_id)
        holds_any = any(each in self.pages or each in self.folder for each in block_hashes)
        drops = holds_any or order is not Order.DROP_IF_HELD
        if drops:
            self.pages.clear()
            self.folder.clear()
            self.world.counts["drops"] += 1
        if order is Order.DROP_AND_STOP_STORING:
            self.stores_pages = False
        purges = self.world.auditor.purges
        self.reports.append(lambda: purges.on_answer(self, purge_id, has_dropped=drops))
        if order is Order.DROP_AND_EXIT:
            self.reports.append(lambda: self.world.lose(self))

    def spread_pages(self):
        self.folder |= self.pages
        if not self.pauses:
            peer = self.world.rng.choice(self.world.workers)
            self.pages = self.world.rng.choice([peer.pages, self.folder]) | self.pages


class AuditWorld:
    """Serves requests, and is the auditor's transport."""

    def __init__(self, seed, fraction=1.0):
        self.rng = random.Random(seed)
        self.now_s = 0.0
        self.workers = []
        self.counts = Counter()
        self.mismatches = []
        self.pages_spread = False
        self.replays_run = True
        self.registry = WorkerRegistry(10, has_listed_workers=False)
        self.recent = RecentPlacements()
        self.auditor = Auditor(self, self.registry, [self.recent], Picker(fraction, self.rng))
        self._numbers = itertools.count()

    # What tests do.

    def start(self, folder=None, **state):
        name = f"worker-{next(self._numbers)}"
        worker = FakeWorker(self, name, {} if folder is None else folder, **state)
        self.join(worker)
        return worker

    def join(self, worker):
        self.workers.append(worker)
        self.registry.add(worker)
        self.registry.review(self.now_s, replies_wait=False)

    def lose(self, worker):
        self.workers.remove(worker)
        self.registry.remove(worker)
        self.registry.review(self.now_s, replies_wait=False)

    def new_request(self, token=0):
        parent = ParentRequest(
            model_name="", identity=self.workers[0].identity, settings=SETTINGS, arrived_at_s=0
        )
        return InFlightRequest(str(next(self._numbers)), parent, [token] * PROMPT_TOKENS, 9, "")

    def damage_page(self, worker, token=0):
        (block_hash,) = self.new_request(token).block_hashes(PROMPT_TOKENS)
        worker.pages[block_hash] = True

    def serve(self, decode, request=None, *, prefill=None, message="", message_bytes=0):
        request = request or self.new_request()
        (block_hash,) = request.block_hashes(PROMPT_TOKENS)
        self.recent.add(decode, [block_hash], self.now_s)
        is_wrong = decode.pages.get(block_hash, False)
        if not decode.pauses:
            decode.pages[block_hash] = is_wrong
        self.counts["served"] += 1
        attempt = Attempt(f"{request.id}.0", (), 9, decode, prefill, 0, 0)
        request.attempt = attempt
        if self.auditor.picks(request, attempt):
            self.auditor.begin(
                request, attempt, message, message_bytes=message_bytes, cache_salt=""
            )
        if self.auditor.is_audited(attempt.id):
            if prefill:
                self.auditor.add_contributor(attempt.id, prefill.id)
            decode.send_evidence(attempt.id, decode.evidence(has_wrong_page=is_wrong))

    def step(self):
        actions = [self._tick]
        for worker in self.workers:
            for queue in (worker.commands, worker.reports):
                if queue:
                    actions.append(lambda queue=queue: queue.popleft()())
            if worker.replays and self.replays_run:
                actions.append(worker.finish_replay)
            if self.pages_spread:
                actions.append(worker.spread_pages)
        self.rng.choice(actions)()

    def run_until(self, condition):
        for _ in range(_MAX_ACTIONS):
            if condition():
                return
            self.step()
        raise AssertionError("The condition never held.")

    def settle(self):
        """Runs until all audits have ended, and checks that they have left nothing behind."""
        self._tick()
        self.run_until(self._is_idle)
        assert self.auditor.open_bytes == 0
        for worker in self.workers:
            assert not (worker.pauses or worker.replays or worker.load)
        return self.auditor.counts

    def wrong_pages(self):
        places = [place for worker in self.workers for place in (worker.pages, worker.folder)]
        return sum(sum(place.values()) for place in places)

    def _is_idle(self):
        has_messages = any(worker.commands or worker.reports for worker in self.workers)
        return not (self.auditor.open_count or has_messages)

    def _tick(self):
        self.now_s += 0.25
        self.auditor.tick(self.now_s)

    # The auditor's transport.

    def replay(self, worker, run_id, message, served):
        assert worker.is_exact
        assert not worker.draining
        assert worker.max_tokens >= PROMPT_TOKENS + len(served.tokens)

        def start():
            worker.replays[run_id] = message
            has_third_runs = self.counts["suspected"] > 0
            assert has_third_runs or len(worker.replays) <= MAX_REPLAYS_PER_WORKER

        self.counts[f"replays on {worker.id}"] += 1
        worker.commands.append(start)

    def cancel(self, worker, run_id):
        self.counts["cancelled"] += 1
        worker.commands.append(lambda: worker.replays.pop(run_id, None))

    def pause_and_drop(self, worker, purge_id, order, block_hashes):
        worker.commands.append(lambda: worker.purge(purge_id, order, block_hashes))

    def resume(self, worker, purge_id):
        worker.commands.append(lambda: worker.pauses.remove(purge_id))

    def suspect(self, request_id, message, words):
        self.counts["suspected"] += 1

    def report(self, mismatch):
        self.mismatches.append(mismatch)
