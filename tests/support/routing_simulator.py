"""The real registry and dispatcher, among fake workers that an operator keeps changing.

A token is a function of a worker's weights and of the tokens so far, and a prompt begins with the
template that rendered it. So a reply shows which model and which settings produced it. Commands
and reports arrive late, and a loss is noticed late. Every check compares what the router does with
the workers that it has been told about, and never with the registry's own view.
"""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, replace

from kvrelay.config.faults import RoutingOptions
from kvrelay.directory.index import BlockIndex, TierIndex
from kvrelay.errors import UnknownModelError
from kvrelay.services.router.routing.dispatcher import Dispatcher, OutdatedRequestError
from kvrelay.services.router.routing.requests import InFlightRequest, ParentRequest
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION
from support.routing_workers import (
    POISON,
    FakeWorker,
    InvariantError,
    WorkerConfig,
    next_token,
    require,
)

OPTIONS = RoutingOptions(disaggregate="always")
LONGEST_PROMPT = 18
MAX_ACTIONS = 200_000
MAX_CLIENTS = 6
HANDOFF_SUCCESS_RATE = 0.9
DIRECTORY_LAG_S = 10


@dataclass(eq=False)
class Client:
    """One client's request, which may be checked and submitted several times."""

    name: str
    text: list
    max_tokens: int | None
    choices: int
    config: WorkerConfig | None = None  # that of the worker whose settings it was checked under
    parent: ParentRequest | None = None
    open_choices: int = 0
    has_had_a_token: bool = False
    losses: int = 0
    submit_the_rest: object = None
    known_tokens: int = (
        0  # The cluster holds this many of its first tokens, so none may compute them.
    )
    reply: list | None = None


class Operator:
    """Runs a script, which yields the seconds that it wants to wait."""

    def __init__(self, world, script):
        self.world = world
        self.script = script
        self.resumes_at_s = world.now_s

    def actions(self):
        if self.world.now_s >= self.resumes_at_s:
            yield 2, self._resume

    def _resume(self):
        wait_s = next(self.script, None)
        if wait_s is None:
            self.world.operators.remove(self)
        else:
            self.resumes_at_s = self.world.now_s + wait_s


class RoutingWorld:
    """Plays the clients, and is the dispatcher's transport."""

    def __init__(self, seed, scenario):
        """`scenario` starts the first workers, and returns the operator's script."""
        self.rng = random.Random(seed)
        self.now_s = 0.0
        self.counts = Counter()
        self.workers = []  # These are the workers that the router has been told about.
        self.our_weights = {"first"}  # Only these may ever answer.
        self.names_in_use = ["", "model"]
        self.clients = []
        self.clients_hang_up = True
        self.clients_arrive = True
        self.handoff_success_rate = HANDOFF_SUCCESS_RATE
        self.loses_no_stream = False  # If so, every reply that has begun is always on some worker.
        self.has_directory = False
        self.pool_index = BlockIndex()
        self.tier_index = TierIndex()
        self.unchecked = deque()
        self.operators = []
        self._numbers = itertools.count()
        self._scenario = scenario

    def connect(self, *, has_listed_workers=False, options=OPTIONS):
        self.dispatcher = Dispatcher(
            self,
            options,
            directory_index=self.pool_index,
            tier_index=self.tier_index,
            has_listed_workers=has_listed_workers,
        )
        self.registry = self.dispatcher.registry

    def run(self):
        self.add_script(self._scenario(self))
        for _ in range(MAX_ACTIONS):
            if not (self.operators or self.clients or self._is_busy()):
                self._check_nothing_is_left()
                return self
            likelihoods, actions = zip(*self._actions(), strict=True)
            (action,) = self.rng.choices(actions, likelihoods)
            action()
            self._check_refusals()
            self._check_streams()
        raise InvariantError("The requests never ended.")

    def _actions(self):
        for part in (*self.workers, *self.operators):
            yield from part.actions()
        yield 1, self._tick
        if self.unchecked:
            yield 3, lambda: self._check_and_submit(self.unchecked.popleft())
        if self.operators and self.clients_arrive and len(self.clients) < MAX_CLIENTS:
            yield 0.5, self.arrive
        if self.clients and self.clients_hang_up:
            yield 0.03, lambda: self._end(self.rng.choice(self.clients), "hung up")

    def _is_busy(self):
        return any(worker.commands or worker.reports for worker in self.workers if worker.alive)

    def _tick(self):
        self.now_s += 0.25
        for worker in self.workers:
            worker.send_heartbeat()
        self.dispatcher.tick(self.now_s)
        if self.has_directory and self.now_s % DIRECTORY_LAG_S == 0:
            for worker in self.workers:
                worker.cache.publish_all()
            self.dispatcher.placer.expire(self.now_s - DIRECTORY_LAG_S)

    # What operators do.

    def start(self, config):
        worker = FakeWorker(self, f"{config.role}-{next(self._numbers)}", config)
        self.workers.append(worker)
        self.dispatcher.on_worker_joined(worker)
        return worker

    def kill(self, worker):
        """Kills a worker. The router learns of it after the reports that were on their way."""

        def notice():
            self.workers.remove(worker)
            for request in self.dispatcher.open:
                attempt = request.attempt
                if attempt and worker in (attempt.decode, attempt.prefill) and not worker.draining:
                    request.client.losses += 1
            self.dispatcher.on_worker_lost(worker, "it was killed")

        if worker.alive:
            worker.alive = False
            worker.reports.append(notice)

    def crash_and_restart(self, worker):
        self.kill(worker)
        self.add_script(self.restart(worker.config))

    def add_script(self, script):
        self.operators.append(Operator(self, script))

    def stop(self, worker):
        """Drains the worker for a while, or not at all, and waits until it has gone."""
        for _ in range(self.rng.randint(0, 3)):  # These are caught before their first token.
            self.arrive()
            self._check_and_submit(self.unchecked.pop())
        if self.rng.random() < 0.5:
            grace_s = self.rng.uniform(0, 4)
            worker.announce_drain(grace_s)
            yield grace_s
        self.kill(worker)
        while worker in self.workers:
            yield 0

    def restart(self, config):
        yield self.rng.uniform(0, 5)
        self.start(config)

    def replace(self, worker, **changes):
        """Starts the new worker first, or stops the old one first."""
        steps = [self.restart(replace(worker.config, **changes)), self.stop(worker)]
        self.rng.shuffle(steps)
        for step in steps:
            yield from step

    # What clients do.

    def arrive(self, text=None):
        rng = self.rng
        client = Client(
            name=rng.choice(self.names_in_use),
            text=text or rng.choices(range(3), k=rng.randint(1, LONGEST_PROMPT - 1)),
            max_tokens=rng.choice([None, None, 2, 25]),
            choices=1 if text else rng.choice([1, 1, 3]),
        )
        self.clients.append(client)
        self.unchecked.append(client)
        return client

    def _check_and_submit(self, client):
        try:
            leader = self.registry.resolve(client.name)
        except UnknownModelError:
            is_offered = any(
                client.name in worker.config.names for worker in self._ready_decoders()
            )
            require(not is_offered, "A name that a ready worker offers was not found.")
            self._end(client, "unknown name")
            return
        client.config = leader.config
        client.parent = ParentRequest(
            model_name=client.name,
            identity=leader.identity,
            settings=leader.settings,
            arrived_at_s=self.now_s,
            has_max_tokens=client.max_tokens is not None,
        )
        client.open_choices = client.choices
        prompt = [leader.config.template, *client.text]
        room = self.registry.max_model_len - len(prompt)
        max_tokens = min(client.max_tokens or room, room)
        parent = client.parent

        def submit(count):
            for _ in range(count):
                request = InFlightRequest(str(next(self._numbers)), parent, prompt, max_tokens, "")
                request.client = client
                request.prompt = prompt
                request.received = []
                if client.parent is parent:
                    self.dispatcher.submit(request)

        # A list's prompts start together. The further choices of one prompt wait for a token.
        at_once = self.rng.choice([1, client.choices])
        client.submit_the_rest = lambda: submit(client.choices - at_once)
        submit(at_once)

    def _end(self, client, outcome):
        self.counts[outcome] += 1
        self.clients.remove(client)
        if client in self.unchecked:
            self.unchecked.remove(client)
        parent = client.parent
        client.parent = None
        for request in list(parent.choices) if parent else ():
            self.dispatcher.finish(request)

    def token_handler(self, token, finish):
        def handle(request):
            client = request.client
            expected = next_token(client.config.weights, request.prompt + request.received)
            require(token == expected, "A reply went on with other weights, or lost its place.")
            require(client.config.weights in self.our_weights, "Another model answered.")
            request.received.append(token)
            client.reply = request.received
            request.last_token_at_s = self.now_s
            request.first_arithmetic = request.arithmetic or request.attempt.decode.arithmetic
            is_first_token = not client.has_had_a_token
            client.has_had_a_token = True
            if self.dispatcher.on_token(request, token, finish):
                self.end_at_length(request)
            elif finish:
                self.counts["moved to a larger pool"] += 1
            if is_first_token:
                client.submit_the_rest()

        return handle

    # The dispatcher's transport.

    def submit_to_decode(self, request, attempt):
        worker = attempt.decode
        tokens = [*request.prompt, *attempt.resumed]
        final_length = len(request.prompt) + attempt.max_tokens
        require(len(tokens) < final_length <= worker.max_tokens, "A request does not fit.")
        if attempt.replaces and attempt.prefill:
            require(not worker.draining, "A stream was handed to a draining worker.")
            require(worker.transfers_kv and attempt.prefill.transfers_kv, "KV cannot move there.")
            self.counts["handover begun"] += 1
        elif attempt.replaces:
            self.counts["resumed in place"] += 1
        elif worker.draining:
            is_last_chance = request.client.has_had_a_token and worker.refusal
            require(is_last_chance, "A draining worker got a request.")
            self.counts["went to a draining worker"] += 1
        self._check_settings(request.client, worker)
        self._check_holders(attempt)
        if not attempt.replaces:
            self._check_arithmetic(request, attempt)
        if attempt.resumed:
            self.counts["resumed"] += 1
        sent = replace(attempt)
        worker.commands.append(lambda: worker.decode(sent, request.client, tokens, final_length))

    def submit_to_prefill(self, request, attempt):
        worker = attempt.prefill
        require(worker.fingerprint == attempt.decode.fingerprint, "KV came from other weights.")
        sent = replace(attempt)
        worker.commands.append(lambda: worker.prefill(sent, request.client))

    def pause(self, worker, attempt_id):
        require(worker.draining, "A stream was paused on a worker that stays.")
        self._check_successor(self.dispatcher.request_of(attempt_id))
        worker.commands.append(lambda: worker.pause(attempt_id))

    def cancel(self, worker, attempt_id):
        worker.commands.append(lambda: worker.cancel(attempt_id))

    def end_at_length(self, request):
        client = request.client
        if len(request.received) < request.max_tokens:
            length = len(request.prompt) + len(request.received)
            sizes = [worker.max_tokens for worker in self._ready_decoders(client.config.weights)]
            require(length >= max(sizes, default=0), "A reply was cut off beside a larger pool.")
            waited_s = self.now_s - request.last_token_at_s
            was_patient = not client.max_tokens or waited_s >= OPTIONS.recovery_timeout
            require(was_patient, "A reply was cut off before max_tokens, with no wait for a pool.")
            self.counts["filled its pool"] += 1
        client.open_choices -= 1
        if not client.open_choices:
            self._end(client, "finished")

    def fail(self, request, error):
        client = request.client
        if client.parent is not request.parent:
            return  # A sibling has failed first.
        if isinstance(error, OutdatedRequestError):
            require(not client.has_had_a_token, "A request that had begun was checked again.")
            self.counts["checked again"] += 1
            client.parent = None
            self.unchecked.append(client)
            return
        if "--max-migrations" in str(error):
            require(client.losses > OPTIONS.max_migrations, "A request was blamed too soon.")
            outcome = "poison stopped" if POISON in client.text else "outlived too many"
        else:
            require("The model changed" in str(error), f"A request failed: {error}")
            require(
                client.has_had_a_token, "A request without a token was not given the new model."
            )
            length = len(request.prompt) + len(request.received)
            is_there = any(
                worker.identity == request.parent.identity and worker.max_tokens > length
                for worker in self.workers
                if worker.role == "decode" and worker.speaks_our_protocol
            )
            require(not is_there, "Its model was still there.")
            outcome = "model changed"
        # A transport may not call back into the dispatcher, so a later action ends the siblings.
        client.parent = None
        self.counts[outcome] += 1
        self.clients.remove(client)
        self.add_script(self._finish_siblings(request.parent))

    def _finish_siblings(self, parent):
        for request in list(parent.choices):
            self.dispatcher.finish(request)
        yield 0

    # The checks.

    def _ready_decoders(self, weights=None):
        """Returns those that have these weights, or by default those that are not refused."""
        return [
            worker
            for worker in self.workers
            if worker.role == "decode"
            and not worker.draining
            and worker.config.protocol == PROTOCOL_VERSION
            and (worker.config.weights == weights if weights else not worker.refusal)
        ]

    def _check_settings(self, client, worker):
        if client.has_had_a_token:
            return
        require(not worker.refusal, "A refused worker got a new request.")
        templates = {
            other.config.template
            for other in self.workers
            if other.role == "decode" and other.config.weights == client.config.weights
            if not client.name or client.name in other.config.names
        }
        is_current = not templates or client.config.template in templates
        require(is_current, "A request began under a template that no worker has any more.")

    def _check_arithmetic(self, request, attempt):
        weights = request.client.config.weights
        length = len(request.prompt) + len(attempt.resumed)
        if attempt.resumed and attempt.decode.arithmetic != request.first_arithmetic:
            usable = [
                worker
                for worker in self._ready_decoders(weights)
                if worker.max_tokens > length and worker.id not in request.failed_on
            ]
            equal = [worker for worker in usable if worker.arithmetic == request.first_arithmetic]
            require(not equal, "A reply moved to another arithmetic, though its own was there.")
            self.counts["changed arithmetic"] += 1

    def _check_holders(self, attempt):
        named = {attempt.decode: attempt.decode_holders, attempt.prefill: attempt.prefill_holders}
        for fetcher, holders in named.items():
            for holder in (each.worker for each in (holders.best, holders.fallback) if each):
                require(
                    holder in self.workers and holder is not fetcher, "There is no such holder."
                )
                require(holder.fingerprint == fetcher.fingerprint, "KV came from other weights.")
                require(holder.transfers_kv and fetcher.transfers_kv, "KV cannot move there.")

    def _check_successor(self, request):
        source = request.attempt.decode
        if request.attempt.successor.arithmetic not in (source.arithmetic, request.arithmetic):
            is_late = self.now_s >= source.hurries_at_s
            require(is_late, "A reply moved to another arithmetic, though it had time to finish.")
            self.counts["handed to another arithmetic"] += 1

    def _check_streams(self):
        if self.loses_no_stream:
            for request in self.dispatcher.open:
                require(request.attempt or not request.received, "A stream has lost its worker.")
                require(not (request.received and request.blamed_losses), "A drain was blamed.")

    def _check_refusals(self):
        """All workers that are told that they are in use have one model, and it is ours."""
        used = {
            (worker.config.protocol, worker.config.weights)
            for worker in self.workers
            if not worker.refusal
        }
        if self._ready_decoders():
            require(len(used) == 1, "A worker that gets no requests was not told so.")
        if any(worker.refusal for worker in self.workers):
            self.counts["refusals seen"] += 1

    def _check_nothing_is_left(self):
        require(not (self.dispatcher.open or self.dispatcher.queued), "A request was left open.")
        self.counts["handed over"] = self.dispatcher.counts.handovers
        for worker in self.workers:
            require(worker.load == 0, "A worker's load was not given back.")
            if worker.alive:
                require(not worker.open_requests, "Work was left behind.")
