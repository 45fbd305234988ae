"""The router's part: it makes up requests, and goes on with each until it has an outcome."""

from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

from kvrelay.engine.request import Holder, Request, Sampling
from support.simulator.model import LONGEST, undisturbed

_MOST_DRAINS = 2
_WAVE = 4


def _name(attempt_id):
    """Each further attempt at a request adds a prime to its id."""
    return attempt_id.rstrip("'")


@dataclass
class Attempt:
    decode: object
    sender: object = None  # This worker computes the prompt, unless the decode worker does.
    paused_id: str = ""  # The sender goes on from this paused request, which is still open there.
    has_token: bool = False


class Router:
    def __init__(self, world, requests):
        self.world = world
        self.rng = world.rng
        self.unsent = requests
        self.requests = {}  # by attempt
        self.open = {}  # by attempt
        self.received = {}
        self.outcomes = {}
        self._reports = deque()
        self._sender_reports = Counter()
        self._drains = 0
        self._submitted_in_wave = 0

    def moves(self):
        world = self.world
        if self.unsent:
            yield self._submit_pace(), self._submit
        if self._reports:
            yield 3, lambda: self._reports.popleft()()
        if world.beyond_pool and self.unsent >= 2 and self.requests and len(self.open) < 2:
            yield 0.1 if self.open else 6, self._submit_crosswise
        if world.beyond_pool and self._drains < _MOST_DRAINS:
            for attempt in self.open.values():
                if attempt.has_token and attempt.decode in world.ready("decode"):
                    yield 0.06, partial(self._drain, attempt.decode)

    def check_outcomes(self):
        assert self.outcomes.keys() == self.received.keys()
        assert set(self._sender_reports.values()) <= {1}
        for name, got in self.received.items():
            expected = undisturbed(self.requests[name])
            assert got == (expected if self.outcomes[name] == "finished" else expected[: len(got)])

    # The workers call these.

    def on_output(self, output):
        attempt = self.open.get(output.request_id)
        if attempt is None:
            return
        self.world.output_arrived()
        name = _name(output.request_id)
        self._close_paused(attempt)
        if output.token:
            self.received[name].append(output.token.id)
        if output.finish:
            del self.open[output.request_id]
            self.outcomes[name] = "finished" if output.token else "no room"
        elif not attempt.has_token:
            attempt.has_token = True
            if attempt.decode.draining and not self.requests[output.request_id].replaces:
                self._pause(output.request_id)

    def on_done(self, handoff_id, committed):
        self._sender_reports[handoff_id] += 1
        if not committed:
            self.on_abandoned(handoff_id)

    def on_abandoned(self, request_id):
        self._reports.append(partial(self.retry, request_id))

    def on_paused(self, request_id):
        self._reports.append(partial(self._give_away, request_id))

    # The faults call these.

    def cancel(self, request_id):
        self._close_paused(self._end_attempt(request_id))
        self.outcomes[_name(request_id)] = "cancelled"

    def retry(self, request_id):
        if request_id not in self.open:
            return
        attempt = self._end_attempt(request_id)
        request = self._next_request(request_id)
        if attempt.paused_id and attempt.sender.alive and self.rng.random() < 0.5:
            self._finish_in_place(request, attempt.sender, attempt.paused_id)
        else:
            self._close_paused(attempt)
            self._place(request)

    def worker_lost(self, worker):
        for request_id, attempt in list(self.open.items()):
            if worker in (attempt.decode, attempt.sender):
                self.retry(request_id)

    # Requests are made up.

    def _submit_pace(self):
        """Beyond the pool, requests come in waves, so that each finds the pages of the last."""
        if self.world.beyond_pool:
            is_wave_over = self._submitted_in_wave == _WAVE
            return 0.02 if is_wave_over and self.open else 6
        return 1.5 if self.world.long_prompts else 0.4

    def _submit(self):
        rng = self.rng
        world = self.world
        self._submitted_in_wave = self._submitted_in_wave % _WAVE + 1
        prompt = tuple(int(rng.random() < 0.2) for _ in range(rng.randint(1, world.longest - 3)))
        salt = rng.choice(["", "", "salt"])
        earlier = rng.choice(list(self.requests.values())) if self.requests else None
        if earlier and world.beyond_pool and rng.random() < 0.7:
            prompt = self._prompt_after(earlier)
            salt = earlier.cache_salt
        elif earlier and world.long_prompts and rng.random() < 0.5:
            # Long prompts would hardly ever begin alike by chance.
            shared = rng.randint(0, min(len(prompt), len(earlier.prompt)))
            prompt = earlier.prompt[:shared] + prompt[shared:]
        self._place(self._new_request(prompt, salt))

    def _submit_crosswise(self):
        """Gives each of two workers a prompt that the other holds."""
        ready = [each for each in self.world.workers if not each.draining]
        earlier = list(self.requests.values())
        for worker, holder in permutations(self.rng.sample(ready, 2)):
            gains = [holder.pages_held_of(each) - worker.pages_held_of(each) for each in earlier]
            best = earlier[gains.index(max(gains))]
            request = self._new_request(self._prompt_after(best), best.cache_salt)
            self._start(replace(request, holder=Holder(holder.name)), Attempt(worker))

    def _new_request(self, prompt, salt):
        rng = self.rng
        world = self.world
        self.unsent -= 1
        sampling = Sampling(max_tokens=rng.randint(1, min(LONGEST, world.longest - len(prompt))))
        is_replay = world.beyond_pool and rng.random() < 0.12
        parent_id = "" if is_replay else rng.choice(["", "", "a", "a", "a", "b"])
        request = Request(
            f"r{self.unsent}", prompt, sampling, salt, parent_id=parent_id, is_replay=is_replay
        )
        self.received[request.id] = []
        world.contents.learn(request)
        return request

    def _prompt_after(self, earlier):
        """Returns the same prompt again, or its conversation's next turn."""
        next_turn = (*earlier.prompt, *undisturbed(earlier), self.rng.randint(0, 1))
        return self.rng.choice([earlier.prompt, next_turn[: self.world.longest - 3]])

    def _next_request(self, request_id):
        resumed = tuple(self.received[_name(request_id)])
        self.world.counts["resumed"] += bool(resumed)
        request = self.requests[request_id]
        unplaced = replace(request, replaces="", holder=None, fallback_holder=None)
        return replace(unplaced, id=f"{request_id}'", resumed=resumed)

    # Attempts begin and end.

    def _place(self, request):
        rng = self.rng
        world = self.world
        if request.is_replay:
            role = rng.choice(["prefill", "decode"])
            self._start(request, Attempt(rng.choice(world.ready(role))))
            return
        share_handed_off = 0.5 if world.long_prompts or world.beyond_pool else 0.85
        sender = rng.choice(world.ready("prefill")) if rng.random() < share_handed_off else None
        self._start(request, Attempt(rng.choice(world.ready("decode")), sender))

    def _start(self, request, attempt):
        decode = attempt.decode
        sender = attempt.sender
        self.requests[request.id] = request
        self.open[request.id] = attempt

        def at_sender():
            its_request = self._with_holder(request, sender)
            sender.send_prompt(replace(its_request, replaces=attempt_paused_id), decode)

        def at_decode():
            its_request = self._with_holder(request, decode)
            if not sender:
                decode.generate(its_request)
                return
            decode.open.add(request.id)
            max_local_tokens = 0 if attempt_paused_id else self.rng.choice([0, 0, 0, 3])
            is_expecting = decode.receiver.expect(its_request, sender.name, max_local_tokens)
            if is_expecting and request.id in self.open:
                sender.commands.append(at_sender)

        attempt_paused_id = attempt.paused_id
        decode.commands.append(at_decode)

    def _with_holder(self, request, worker):
        """The router's view may be out of date, so any worker may be named, even a dead one."""
        world = self.world
        if request.holder or not world.beyond_pool or self.rng.random() < 0.1:
            return request
        if self.rng.random() < 0.2:
            known = world.every_worker.values() if world.faults.are_on else world.workers
            holder = self.rng.choice([each for each in known if each is not worker])
        else:
            others = [each for each in world.workers if each is not worker]
            holder = max(others, key=lambda each: each.pages_held_of(request))
        fallback = self.rng.choice([each for each in world.workers if each is not worker])
        return replace(
            request,
            holder=Holder(holder.name),
            fallback_holder=Holder(fallback.name, tokens=self.rng.randrange(len(request.prompt))),
        )

    def _end_attempt(self, request_id):
        attempt = self.open.pop(request_id)
        attempt.decode.commands.append(partial(attempt.decode.cancel, request_id))
        if attempt.sender:
            attempt.sender.commands.append(partial(attempt.sender.sender.cancel, request_id))
        return attempt

    # A draining worker gives its streams away.

    def _drain(self, worker):
        """The worker stays, so that it is checked for leaks at the end."""
        self._drains += 1
        worker.draining = True
        if not self.world.ready(worker.role):
            self.world.add_worker(worker.role)
        for request_id, attempt in self.open.items():
            if attempt.decode is worker and attempt.has_token:
                self._pause(request_id)

    def _pause(self, request_id):
        if not self.requests[request_id].is_replay:
            worker = self.open[request_id].decode
            worker.commands.append(partial(worker.scheduler.pause, request_id))

    def _give_away(self, paused_id):
        if paused_id not in self.open:
            return
        giver = self.open.pop(paused_id).decode
        request = self._next_request(paused_id)
        if self.rng.random() < 0.1:
            self._finish_in_place(request, giver, paused_id)
        else:
            taker = self.rng.choice(self.world.ready("decode"))
            self._start(request, Attempt(taker, giver, paused_id))

    def _finish_in_place(self, request, worker, paused_id):
        self.world.counts["paused streams that stayed"] += 1
        self._start(replace(request, replaces=paused_id), Attempt(worker))
        worker.commands.append(partial(worker.cancel, paused_id))

    def _close_paused(self, attempt):
        if attempt.paused_id:
            attempt.sender.commands.append(partial(attempt.sender.cancel, attempt.paused_id))
            attempt.paused_id = ""
