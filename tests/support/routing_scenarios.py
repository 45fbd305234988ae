"""What operators do to a cluster, as scripts for the routing simulator.

Each scenario starts the first workers, and returns a script that yields the seconds to wait.
"""

from dataclasses import replace

from kvrelay.config.faults import RoutingOptions
from kvrelay.graph.cache_specs import PAGE_TOKENS
from support.routing_workers import POISON, WorkerConfig, require

POOL_SIZES = (20, 30, 45)


def _start_cluster(world, base, **varied):
    """Starts one to three decode workers, and up to two prefill workers.

    Each worker gets a random one of the values that `varied` gives for a field of its config.
    """
    rng = world.rng
    roles = ["decode"] * rng.randint(1, 3) + ["prefill"] * rng.randint(0, 2)
    workers = []
    for role in roles:
        changes = {name: rng.choice(values) for name, values in varied.items()}
        workers.append(world.start(replace(base, role=role, **changes)))
    return workers


def _in_any_order(world, workers):
    return world.rng.sample(workers, len(workers))


def rolling_settings(world):
    """Every worker is replaced in turn, twice, by one with another template and another name."""
    world.connect()
    _start_cluster(world, WorkerConfig(names=("name-0", "model")))
    world.names_in_use = ["", "model", "name-0", "name-1", "name-2"]

    def script():
        for turn in (1, 2):
            for worker in _in_any_order(world, world.workers):
                yield world.rng.uniform(0, 2)
                yield from world.replace(worker, template=turn, names=(f"name-{turn}", "model"))
            yield 3
            require(world.registry.names == [f"name-{turn}", "model"], "Old names are served.")

    return script()


def rolling_pool_sizes(world):
    """Workers differ in pool size and arithmetic, and so do their replacements."""
    world.connect()
    varied = {
        "pool_size": POOL_SIZES,
        "arithmetic": ("avx2", "avx512"),
        "transfers_kv": (True, True, False),
    }
    _start_cluster(world, WorkerConfig(), **varied)

    def script():
        for _ in range(5):
            yield world.rng.uniform(0, 3)
            changes = {name: world.rng.choice(values) for name, values in varied.items()}
            yield from world.replace(world.rng.choice(world.workers), **changes)

    return script()


def rolling_weights(world):
    """The same name gets new weights, while a worker of another release is connected."""
    world.connect()
    workers = _start_cluster(world, WorkerConfig())
    world.start(WorkerConfig(protocol="0"))
    world.our_weights.add("second")

    def script():
        for worker in _in_any_order(world, workers):
            yield world.rng.uniform(0, 3)
            yield from world.replace(worker, weights="second", template=1)
        yield 3

    return script()


def _crash_and_restart(world, workers):
    for worker in _in_any_order(world, workers):
        yield world.rng.uniform(0, 3)
        world.kill(worker)
    yield 2
    for worker in workers:
        yield from world.restart(worker.config)
    yield 3


def two_serves(world):
    """This router has a --worker list. Others share its Redis, and maybe its model's name."""
    world.connect(has_listed_workers=True)
    theirs = WorkerConfig(weights="theirs", names=world.rng.choice([("model",), ("theirs",)]))
    _start_cluster(world, theirs)
    return _crash_and_restart(world, _start_cluster(world, WorkerConfig(is_listed=True)))


def two_models_in_one_redis(world):
    """This router finds its workers through Redis, where another model's workers also appear."""
    world.connect()
    ours = _start_cluster(world, WorkerConfig())
    _start_cluster(world, WorkerConfig(weights="theirs", names=("theirs",)))
    return _crash_and_restart(world, ours)


def other_weights_under_our_name(world):
    """The only decode worker crashes under a reply, beside one that has the wrong weights."""
    world.connect()
    ours = world.start(WorkerConfig())
    world.start(WorkerConfig(weights="theirs"))
    world.clients_hang_up = False

    def script():
        while not any(request.reply_length for request in _streams(world)):
            yield 0
        ours.reports.clear()  # The crash loses them, so the reply is certain to be open.
        world.kill(ours)
        yield 2
        yield from world.restart(ours.config)
        yield 3

    return script()


def _streams(world):
    return [request for request in world.dispatcher.open if request.attempt]


def poisoned_request(world):
    """One request kills each decode worker that runs it."""
    world.connect()
    _start_cluster(world, WorkerConfig())

    def script():
        yield 3
        world.arrive(text=[POISON])
        yield 10

    return script()


def _await_exits(world, workers):
    while any(worker in world.workers for worker in workers):
        yield 0


def rolling_drains(world):
    """Decode workers drain one at a time, and take as long as they need. Some have no room."""
    world.connect()
    world.loses_no_stream = True
    world.start(WorkerConfig())
    _start_cluster(world, WorkerConfig(), is_full=(False, False, True))

    def script():
        for _ in range(4):
            yield world.rng.uniform(1, 4)
            worker = world.rng.choice([each for each in world.workers if each.role == "decode"])
            worker.drain()
            yield from _await_exits(world, [worker])
            world.start(worker.config)

    return script()


def everything_drains(world):
    """All workers are told to drain at about the same time, and new ones come much later."""
    world.connect()
    world.loses_no_stream = True
    world.handoff_success_rate = 0.6
    workers = [world.start(WorkerConfig()) for _ in range(world.rng.randint(2, 4))]

    def script():
        yield world.rng.uniform(0, 3)
        world.clients_arrive = False
        # A request that reaches a worker as it exits is moved, whether or not streams are too.
        while world.unchecked or world.dispatcher.queued or any(each.commands for each in workers):
            yield 0
        for worker in _in_any_order(world, workers):
            worker.drain()
            yield world.rng.choice([0, 0, 0.5, 1])
        yield from _await_exits(world, workers)
        world.start(WorkerConfig())

    return script()


def _converse(world):
    """Plays an agent, whose every turn repeats the last one with its reply."""
    history = []
    for _ in range(4):
        new_text = world.rng.choices(range(500), k=world.rng.randint(1, 40))
        client = world.arrive(text=history + new_text)
        client.max_tokens = world.rng.randint(1, 35)
        # The prompt begins with one token of the template, and a reply's last token has no KV.
        client.known_tokens = len(history) - len(history) % PAGE_TOKENS
        while client in world.clients:
            yield 0
        history = client.text + client.reply
        yield world.rng.choice([0, 0, 0, 22])


def agents(world):
    """Agents take turns under any routing options. Pools are too small, but tiers keep the rest."""
    rng = world.rng
    options = RoutingOptions(
        disaggregate=rng.choice(["auto", "always"]), placement=rng.choice(["cost", "round-robin"])
    )
    world.connect(options=options)
    world.has_directory = rng.random() < 0.5
    world.clients_arrive = False
    world.clients_hang_up = False
    world.handoff_success_rate = 1
    _start_cluster(world, WorkerConfig(pool_size=400, cache_pages=6, has_tiers=True))
    for _ in range(2):
        world.add_script(_converse(world))
    return _converse(world)
