"""The seeded loop, which plays the router and injects the faults."""

import random
from collections import Counter, deque
from dataclasses import replace

from kvrelay.engine.request import Request, Sampling
from kvrelay.graph.cache_specs import KvGroup, StateGroup
from support.simulator.model import LONGEST, PAGE, undisturbed
from support.simulator.workers import Decode, Prefill


def _name(attempt_id):
    return attempt_id.rstrip("'")


class World:
    """Also plays the router. `cancel_at` cancels every open request at that move.

    With `long_prompts`, the model has a window, and most prompts are several times as long.
    """

    def __init__(self, seed, *, faults=True, cancel_at=None, requests=14, long_prompts=False):
        self.rng = rng = random.Random(seed)
        self.faults = faults
        self.cancel_at = cancel_at
        self.long_prompts = long_prompts
        self.longest = 3 * LONGEST if long_prompts else LONGEST
        windowed_models = [[None, 3], [4], [None, 5, 2], [None, None, 4], [6, 3]]
        full_models = [] if long_prompts else [[None], [None], [None, None]]
        windows = rng.choice(windowed_models + full_models)
        self.groups = [KvGroup(1, 1, 1, window, page_tokens=PAGE) for window in windows]
        if rng.random() < 0.2:
            self.groups.append(KvGroup(1, 1, 1, chunk=5, page_tokens=PAGE))
        self.groups.sort(key=lambda group: group.history_tokens, reverse=True)
        self.separates_replies = rng.random() < 0.4
        self.has_state = rng.random() < 0.3
        if self.has_state:
            self.groups.append(StateGroup(1, 1, 1, page_tokens=PAGE, snapshot_tokens=3 * PAGE))
        self.decoders = {f"d{i}": Decode(self, f"d{i}") for i in range(rng.randint(1, 2))}
        self.prefillers = [Prefill(self, f"p{i}") for i in range(rng.randint(1, 2))]
        self.every_decoder = dict(self.decoders)
        self.links = []
        self.transfers = []
        self.ended = []
        self.eventful_moves = []
        self.reports = deque()
        self.counts = Counter()
        self.unsent = requests
        self.moves_made = 0
        self.now_s = 0.0
        self.requests = {}  # by attempt
        self.open = {}  # by attempt
        self.received = {}
        self.outcomes = {}
        self.prefill_reports = Counter()

    def run(self):
        while self.unsent or self.open or not self._quiet():
            assert self.moves_made < 30_000, "stuck"
            if self.moves_made == self.cancel_at:
                for request_id in list(self.open):
                    self._cancel(request_id)
            weights, moves = zip(*self._moves(), strict=True)
            (move,) = self.rng.choices(moves, weights)
            move()
            self.moves_made += 1
            if move != self._tick:
                self.eventful_moves.append(self.moves_made)
            for decode in self.decoders.values():
                decode.receiver.grant_pending()
            for prefill in self.prefillers:
                prefill.sender.ask_ahead()
        self._audit()
        return self

    def on_output(self, output):
        if output.request_id not in self.open:
            return
        name = _name(output.request_id)
        if output.token:
            self.received[name].append(output.token.id)
        if output.finish:
            del self.open[output.request_id]
            self.outcomes[name] = "finished" if output.token else "no room"

    def on_done(self, request_id, committed):
        self.prefill_reports[request_id] += 1
        if not committed:
            self.reports.append(lambda: self.retry(request_id))

    def retry(self, request_id):
        if request_id in self.open:
            self._end_attempt(request_id)
            resumed = tuple(self.received[_name(request_id)])
            self.counts["resumed"] += bool(resumed)
            self._attempt(replace(self.requests[request_id], id=f"{request_id}'", resumed=resumed))

    def _moves(self):
        self.links = [
            x for x in self.links if x.open_at_decode or x.open_at_prefill or not x.broken
        ]
        self.transfers = [
            t for t in self.transfers if t.pages or (t.prefill.alive and not t.reported)
        ]
        for part in (*self.decoders.values(), *self.prefillers, *self.links, *self.transfers):
            yield from part.moves()
        yield 0.5, self._tick
        if self.unsent:
            yield 1.5 if self.long_prompts else 0.4, self._submit
        if self.reports:
            yield 3, lambda: self.reports.popleft()()
        for link in self.ended:
            if link.fenced or not (
                link.prefill.alive or any(t.link is link for t in self.transfers)
            ):
                yield 0.3, lambda link=link: self._cut_off(link)
            elif link.decode.fences:
                yield 1, lambda link=link: setattr(link, "fenced", True)
        if not self.faults:
            return
        rng = self.rng
        if self.open:
            yield 0.1, lambda: self._cancel(rng.choice(list(self.open)))
            yield 0.03, lambda: self.retry(rng.choice(list(self.open)))
            yield 0.01, lambda: self._kill(rng.choice(self.prefillers))
            yield 0.005, lambda: self._kill_decode(rng.choice(list(self.decoders.values())))
            if self.links:
                yield 0.05, lambda: rng.choice(self.links).cut(rng)
        if pending := [t for t in self.transfers if t.prefill.alive and not t.reported]:
            yield 0.05, lambda: rng.choice(pending).report(None)
            yield 0.03, lambda: (t := rng.choice(pending)).prefill.sender.write_stalled(t.write)
        # Unfenced, a failed write holds its pages until the writer ends, so somebody restarts it.
        for prefill in self.prefillers:
            if prefill.failed:
                yield 0.02, lambda prefill=prefill: self._kill(prefill)

    def _submit(self):
        rng = self.rng
        self.unsent -= 1
        prompt = tuple(int(rng.random() < 0.2) for _ in range(rng.randint(1, self.longest - 3)))
        if self.long_prompts and self.requests and rng.random() < 0.5:
            # Long prompts would hardly ever begin alike by chance.
            earlier = rng.choice(list(self.requests.values())).prompt
            shared = rng.randint(0, min(len(prompt), len(earlier)))
            prompt = earlier[:shared] + prompt[shared:]
        sampling = Sampling(max_tokens=rng.randint(1, min(LONGEST, self.longest - len(prompt))))
        salt = rng.choice(["", "", "salt"])
        parent_id = rng.choice(["", "", "a", "a", "a", "b"])
        request = Request(f"r{self.unsent}", prompt, sampling, salt, parent_id=parent_id)
        self.received[request.id] = []
        self._attempt(request)

    def _attempt(self, request):
        rng = self.rng
        decode = rng.choice(list(self.decoders.values()))
        is_handed_off = rng.random() < (0.5 if self.long_prompts else 0.85)
        prefill = rng.choice(self.prefillers) if is_handed_off else None
        self.requests[request.id] = request
        self.open[request.id] = (decode, prefill)

        def at_prefill():
            prefill.connect(decode.name)
            prefill.sender.submit(request, decode.name)

        def at_decode():
            decode.open.add(request.id)
            if not prefill:
                decode.scheduler.add(request)
                return
            expecting = decode.receiver.expect(request, prefill.name, rng.choice([0, 0, 0, 3]))
            if expecting and request.id in self.open:
                prefill.commands.append(at_prefill)

        decode.commands.append(at_decode)

    def _cancel(self, request_id):
        self._end_attempt(request_id)
        self.outcomes[_name(request_id)] = "cancelled"

    def _end_attempt(self, request_id):
        decode, prefill = self.open.pop(request_id)
        decode.commands.append(lambda: decode.cancel(request_id))
        if prefill:
            prefill.commands.append(lambda: prefill.sender.cancel(request_id))

    def _kill(self, prefill):
        self.prefillers[self.prefillers.index(prefill)] = Prefill(self, f"p@{self.moves_made}")
        self._bury(prefill)

    def _kill_decode(self, decode):
        del self.decoders[decode.name]
        name = f"d@{self.moves_made}"
        self.decoders[name] = self.every_decoder[name] = Decode(self, name)
        self._bury(decode)

    def _bury(self, worker):
        worker.alive = False
        for link in self.links:
            if worker in (link.prefill, link.decode):
                link.cut(self.rng)
        for request_id, workers in list(self.open.items()):
            if worker in workers:
                self.retry(request_id)

    def _cut_off(self, link):
        self.ended.remove(link)
        if link.decode.alive:
            link.decode.receiver.cut_off(link.epoch)

    def _tick(self):
        self.now_s += self.rng.choice([0.1, 10])
        for decode in self.decoders.values():
            decode.receiver.tick(self.now_s)

    def _quiet(self):
        engines = (*self.decoders.values(), *self.prefillers)
        return not (
            any(engine.steps or engine.commands for engine in engines)
            or any(prefill.sender.handoffs for prefill in self.prefillers)
            or any(decode.receiver.handoffs for decode in self.decoders.values())
        )

    def _audit(self):
        assert self.outcomes.keys() == self.received.keys()
        assert set(self.prefill_reports.values()) <= {1}
        for request_id, got in self.received.items():
            expected = undisturbed(self.requests[request_id])
            assert got == (
                expected if self.outcomes[request_id] == "finished" else expected[: len(got)]
            )
        for engine in (*self.decoders.values(), *self.prefillers):
            scheduler = engine.scheduler
            counts = engine.scheduler.cache.counts()
            assert not (scheduler.running or scheduler.waiting)
            assert not any(connector.receiving() for connector in scheduler.connectors)
            assert counts.free + counts.cached == counts.total
            assert counts.quarantined == 0
