"""The real scheduler and handoff machines in a seeded, hostile world.

A page's memory holds, for each slot, the tokens that its KV was computed from. Every read checks
them, so a stray write or a reused page shows at once. Steps run late and overlap. Writes land one
page at a time, in any order, perhaps after they were reported failed, perhaps never, and read
their source only as they land. Links break, windows are fenced, and workers of both roles die.
Windowed pools are often smaller than a prompt, and every step checks which of their pages are held.
In some worlds the back end is a GPU's: a prompt's KV then differs from a reply's.
The router's part is played here too: a request whose attempt fails goes on in another.
"""

import math
import random
import zlib
from collections import Counter, deque
from dataclasses import replace
from itertools import takewhile
from operator import eq

from kvrelay.engine.batch import NO_TOKEN, StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.windows import HANDOFF_MARGIN_PAGES
from kvrelay.engine.queue_policy import QueuePolicy, ShortestPromptFirst
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.page_tables import HostPageTables
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup, StateGroup
from kvrelay.kernels.step_arrays import PLACEHOLDER
from kvrelay.kvtransfer.receiver import Receiver
from kvrelay.kvtransfer.sender import Sender
from support.stepping import each_output

PAGE = 2  # with a vocabulary of 2, this makes requests share pages all the time
LONGEST = 16
PROMPT_CHUNK = 3


class ForeignReadError(AssertionError):
    pass


class OutOfReachError(AssertionError):
    """A windowed page is held, although no sequence, step or transfer needs it."""


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) >> 7 & 1


def undisturbed(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt) :]


def is_windowed(group):
    return isinstance(group, KvGroup) and group.history_tokens < math.inf


def _handed_off_pages(sequence, index, group):
    """Returns the pages that a sequence holds of its last window and the margin before that."""
    length = len(sequence.tokens)
    margin_start = max(0, length - HANDOFF_MARGIN_PAGES * PAGE)
    first = _needed_indices(group, margin_start, length).start
    return {(index, page) for page in sequence.page_tables[index][first:] if page}


def _needed_indices(group, start, end):
    """Returns the table entries that the tokens up to `end` read, if they resume at a page."""
    return range(group.first_key(start - start % PAGE) // PAGE, math.ceil(end / PAGE))


def _name(attempt_id):
    return attempt_id.rstrip("'")


class LatestFirst(QueuePolicy):
    """Has prompts start beside each other and take turns, so that they compete for pages."""

    def __init__(self, rng):
        self.rng = rng

    def priority(self, sequence, **_):
        return max(1, 1000 - sequence.arrival)

    def order(self, ready):
        self.rng.shuffle(ready)
        return sorted(ready, key=lambda sequence: sequence.is_prefilling)


class Engine:
    """A real scheduler, whose steps run against the simulated memory of its pages."""

    def __init__(self, world, queue_policy):
        self.world = world
        rng = world.rng
        pages = world.longest // PAGE + rng.randint(0, 12)
        sizes = [self._pool_size(group, pages) for group in world.groups]
        if world.long_prompts and rng.random() < 0.6:
            queue_policy = LatestFirst(rng)
        cache = KvCache(
            world.groups,
            sizes,
            b"",
            prefix_caching=rng.random() < 0.9,
            separates_replies=world.separates_replies,
            prompt_chunk_tokens=PROMPT_CHUNK,
        )
        self.scheduler = Scheduler(
            cache,
            max_sequences=rng.randint(1, 5),
            max_step_tokens=rng.randint(cache.prompt_chunk_tokens, 8),
            queue_policy=queue_policy,
            overlap_scheduling=rng.random() < 0.5,
            max_draft_tokens=0 if world.has_state else rng.choice([0, 1, 2, 2]),
            least_share=rng.randint(1, 2),
        )
        # As on a GPU, these three are kept by batch slot from step to step.
        self.tables = HostPageTables(len(world.groups))
        self.last_sampled = {}
        self.num_rejected = {}
        self.memory = {}  # This is keyed by (group, page).
        self.steps = deque()
        self.commands = deque()
        self.command_pace = rng.choice([3, 0.5])
        # These tables are as of the last step that was launched, where the others lag behind.
        self._launched_tables = HostPageTables(len(world.groups))
        self._windowed = [(i, group) for i, group in enumerate(world.groups) if is_windowed(group)]
        self._pages_of_steps = deque()  # For each step in flight, this has its windowed pages.
        self._pages_of_last_step = set()

    def _pool_size(self, group, pages):
        rng = self.world.rng
        if isinstance(group, StateGroup):
            return rng.randint(2, 8)
        if not is_windowed(group) or rng.random() < 0.2:
            return pages
        shortest_step = PROMPT_CHUNK if self.world.separates_replies and self.world.has_state else 1
        # The smallest pool that will do has a window and a step, with a part of a page at each end.
        least = math.ceil((group.history_tokens - 1) / PAGE) + math.ceil((shortest_step + 1) / PAGE)
        least += HANDOFF_MARGIN_PAGES
        return least + rng.choice([0, 0, 1, least, least + 3, 2 * least, 3 * least])

    def moves(self):
        sequences = (*self.scheduler.running.values(), *self.scheduler.waiting.values())
        backlog = any(each.num_scheduled_tokens < len(each.tokens) for each in sequences)
        if len(self.steps) < 2 and (backlog or self.steps):
            yield 3, self.launch
        if self.steps:
            yield 3, self.collect
        if self.commands:
            yield self.command_pace, lambda: self.commands.popleft()()

    def launch(self):
        if batch := self.scheduler.schedule():
            assert len(batch.arrays().token_ids()) <= self.scheduler.max_step_tokens
            self.steps.append(batch)
            if self._windowed:
                self._pages_of_steps.append(self._windowed_pages_of(batch))
                self._check_windowed_pages()

    def _windowed_pages_of(self, batch):
        segments = self._launched_tables.segments(batch.arrays())
        pages = {
            (index, page)
            for index, _ in self._windowed
            for segment in segments
            for page in segment.tables[index]
            if page
        }
        for scheduled in batch:
            sequence = scheduled.sequence
            # After a hit, a sender holds the margin until its first step ends, even if cancelled.
            if sequence.is_sent and scheduled.start == sequence.num_computed_tokens:
                for index, group in self._windowed:
                    pages |= _handed_off_pages(sequence, index, group)
        return pages

    def _check_windowed_pages(self):
        """The pools hold what is within reach of a sequence, a step or a transfer, and no more."""
        scheduler = self.scheduler
        receiving = [each for connector in scheduler.connectors for each in connector.receiving()]
        in_steps = set().union(*self._pages_of_steps)
        # A sequence that ends keeps the pages of both its steps until the second has ended.
        needed = in_steps | (self._pages_of_last_step if self.steps else set())
        needed |= {(ref.group, ref.page) for ref in self.pages_of_transfers()}
        # Rejected draft tokens leave their pages, and a start takes those of a prompt's chunk.
        tokens_ahead = 2 * scheduler.max_draft_tokens + scheduler.cache.prompt_chunk_tokens - 1
        held = set()
        for index, group in self._windowed:
            pool = scheduler.cache.pools[index]
            held |= {(index, page) for page in range(1, pool.total + 1) if pool.is_held(page)}
            sliding_prompts = 0
            for sequence in (*scheduler.running.values(), *receiving):
                end = sequence.num_scheduled_tokens + tokens_ahead
                table = sequence.page_tables[index]
                reach = _needed_indices(group, sequence.num_computed_tokens, end)
                needed |= {(index, page) for page in table[reach.start : reach.stop]}
                if sequence in receiving:
                    needed |= _handed_off_pages(sequence, index, group)
                if sequence.is_prefilling and reach.start > 0:
                    sliding_prompts += 1
                    is_longer = len(sequence.tokens) > pool.total * PAGE
                    self.world.counts["steps of a prompt longer than its pool"] += is_longer
            self.world.counts["steps with two prompts past their window"] += sliding_prompts > 1
        if not in_steps <= held:
            raise ForeignReadError(f"a step can touch {in_steps - held}, which nobody holds")
        if not held <= needed:
            raise OutOfReachError(f"{held - needed}")

    def collect(self):
        batch = self.steps.popleft()
        token_ids = []
        proposals = {}
        for scheduled, segment in zip(batch, self.tables.segments(batch.arrays()), strict=True):
            request = self.world.requests[scheduled.request_id]
            start = segment.start
            fed = tuple(segment.tokens)
            if fed[0] == PLACEHOLDER:
                start -= self.num_rejected[scheduled.slot]
                fed = (self.last_sampled[scheduled.slot], *fed[1:])
                self.world.counts["steps after drafts"] += start < segment.start
            truth = (*request.prompt, *undisturbed(request))
            num_known = start + len(fed) - len(scheduled.draft_tokens)
            tokens = truth[:start] + fed
            assert tokens[:num_known] == truth[:num_known]
            self._compute(request, segment, start, tokens)
            if not scheduled.samples:
                continue
            sampled = [next_token(tokens[:end]) for end in range(num_known, len(tokens) + 1)]
            token_ids += sampled
            accepted = sum(takewhile(bool, map(eq, sampled, scheduled.draft_tokens)))
            self.last_sampled[scheduled.slot] = sampled[accepted]
            self.num_rejected[scheduled.slot] = len(scheduled.draft_tokens) - accepted
            following = truth[num_known + accepted + 1 :][:5]
            proposals[scheduled.slot] = [x ^ (self.world.rng.random() < 0.2) for x in following]
        self.complete(batch, StepResults(token_ids, proposals=proposals))
        if self._windowed:
            self._pages_of_last_step = self._pages_of_steps.popleft()
            self._check_windowed_pages()

    def _compute(self, request, segment, start, tokens):
        """Checks all that a segment reads, and writes what it computes."""
        prompt_length = len(request.prompt)
        separates = self.world.separates_replies
        if separates:
            assert segment.is_reply == (start >= prompt_length) == (len(tokens) > prompt_length)

        def content(length):
            reply_start = prompt_length if separates and length > prompt_length else None
            return request.cache_salt, tokens[:length], reply_start

        for index, (group, table) in enumerate(zip(self.world.groups, segment.tables, strict=True)):
            if isinstance(group, StateGroup):
                assert not separates or segment.is_reply or start % PROMPT_CHUNK == 0
                if start and self.memory.get((index, table[0])) != {0: content(start)}:
                    raise ForeignReadError(f"{request.id}'s state at {start}")
                self.memory[index, table[1]] = {0: content(len(tokens))}
                continue
            for position in range(group.first_key(start), len(tokens)):
                assert table[position // PAGE] != 0
                page = self.memory.setdefault((index, table[position // PAGE]), {})
                if position >= start:
                    page[position % PAGE] = content(position + 1)
                elif page.get(position % PAGE) != content(position + 1):
                    raise ForeignReadError(f"{request.id} at {position}")


class Decode(Engine):
    def __init__(self, world, name):
        super().__init__(world, QueuePolicy())
        self.name = name
        self.receiver = Receiver(self.scheduler, self, drain_timeout_s=5)
        self.links = {}
        self.open = set()
        self.alive = True
        self.fences = world.rng.random() < 0.5

    def complete(self, batch, results):
        for output in each_output(self.scheduler.complete(batch, results)):
            self.deliver(output)

    def pages_of_transfers(self):
        return [ref for handoff in self.receiver.handoffs.values() for ref in handoff.granted]

    def send(self, writer, message):
        if link := self.links.get(writer):
            link.to_sender.append(message)

    def deliver(self, output):
        if output.finish:
            self.open.remove(output.request_id)
        self.world.on_output(output)

    def abandon(self, request_id):
        self.open.remove(request_id)
        self.world.reports.append(lambda: self.world.retry(request_id))

    def quarantined(self, writer, epoch):
        if self.fences and (link := self.links.get(writer)) and link.epoch == epoch:
            link.distrusted = True

    def cancel(self, request_id):
        if request_id in self.open:
            self.open.remove(request_id)
            self.scheduler.cancel(request_id)
            self.receiver.cancel(request_id)


class Prefill(Engine):
    def __init__(self, world, name):
        super().__init__(world, ShortestPromptFirst())
        self.name = name
        self.alive = True
        self.failed = False
        self.sender = Sender(self.scheduler, self)
        self.links = {}

    def complete(self, batch, results):
        not_finite = self.world.faults and self.world.rng.random() < 0.04
        if not_finite:
            results = StepResults([NO_TOKEN] * batch.num_rows)
        outputs = each_output(self.scheduler.complete(batch, results))
        assert not outputs, "the sender takes every output"

    def pages_of_transfers(self):
        open_transfers = [t for t in self.world.transfers if t.prefill is self and not t.reported]
        return [ref for transfer in open_transfers for ref in transfer.write.sources]

    def connect(self, target):
        if target not in self.links:
            self.links[target] = Link(self, self.world.every_decoder[target])
            self.world.links.append(self.links[target])

    def send(self, target, message):
        if (link := self.links.get(target)) and not link.broken:
            link.to_receiver.append(message)

    def write(self, write):
        self.world.transfers.append(Transfer(self, write, self.links[write.target]))

    def done(self, request_id, committed):
        self.world.on_done(request_id, committed)


class Link:
    """In order until it breaks. Then a tail of messages is lost, and each end finds out late."""

    def __init__(self, prefill, decode):
        self.prefill = prefill
        self.decode = decode
        self.to_receiver = deque()
        self.to_sender = deque()
        self.accepted = self.distrusted = self.fenced = False
        self.epoch = None
        self.broken = not decode.alive
        self.pace = decode.world.rng.choice([3, 3, 3, 0.5])

    @property
    def open_at_decode(self):
        return self.decode.alive and self.decode.links.get(self.prefill.name) is self

    @property
    def open_at_prefill(self):
        return self.prefill.alive and self.prefill.links.get(self.decode.name) is self

    def cut(self, rng):
        self.broken = True
        for _ in range(rng.randint(0, len(self.to_receiver))):
            self.to_receiver.pop()

    def moves(self):
        writer = self.prefill.name
        receiver = self.decode.receiver
        sender = self.prefill.sender
        if not self.accepted and not self.broken:
            yield 3, self._accept
        if self.open_at_decode and self.distrusted:
            yield 1, self.close_at_decode
        if self.open_at_decode and self.to_receiver:
            yield self.pace, lambda: receiver.receive(writer, self.to_receiver.popleft())
        elif self.open_at_decode and self.broken:
            yield 1, self.close_at_decode
        if self.open_at_prefill and self.broken:
            yield 1, self._close_at_prefill
        elif self.open_at_prefill and self.to_sender:
            yield 3, lambda: sender.receive(self.decode.name, self.to_sender.popleft())

    def _accept(self):
        if last := self.decode.links.get(self.prefill.name):
            last.close_at_decode()
        self.accepted = True
        self.decode.links[self.prefill.name] = self
        self.epoch = self.decode.receiver.link_opened(self.prefill.name)

    def close_at_decode(self):
        self.broken = True
        self.decode.world.ended.append(self)
        del self.decode.links[self.prefill.name]
        self.decode.receiver.link_lost(self.prefill.name)

    def _close_at_prefill(self):
        del self.prefill.links[self.decode.name]
        self.prefill.sender.link_lost(self.decode.name)
        if self.decode.alive:
            self.prefill.connect(self.decode.name)


class Transfer:
    def __init__(self, prefill, write, link):
        self.prefill = prefill
        self.write = write
        self.link = link
        self.pages = list(zip(write.sources, write.destinations, strict=True))
        self.reported = False
        self.pace = prefill.world.rng.choice([3, 3, 0.05])

    def moves(self):
        if self.pages:
            yield self.pace, self._land
        elif self.prefill.alive and not self.reported:
            yield 3, lambda: self.report(len(self.write.sources))

    def report(self, size):
        self.reported = True
        if size is None and len(self.pages) == len(self.write.sources) > 2:
            # The write never began.
            size = 0
            self.pages = []
        self.prefill.failed |= size is None and not self.link.decode.fences
        self.prefill.sender.write_ended(self.write, size)

    def _land(self):
        world = self.prefill.world
        source, destination = self.pages.pop(world.rng.randrange(len(self.pages)))
        lost = (self.reported or not self.prefill.alive) and world.rng.random() < 0.3
        world.counts["late pages fenced"] += self.link.fenced
        if not (lost or self.link.fenced):
            content = dict(self.prefill.memory[source.group, source.page])
            self.link.decode.memory[destination.group, destination.page] = content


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
