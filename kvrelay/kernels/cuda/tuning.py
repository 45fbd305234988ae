"""Times the candidate tiles on the user's card, within a time limit, and keeps the fastest."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.lone_layer import LoneLayer
from kvrelay.kernels.cuda.tile_cache import TileCache
from kvrelay.kernels.cuda.tile_trials import Kind, Step, find_kinds
from kvrelay.kernels.cuda.tiles import TileConfig

TIME_LIMIT_S = 60.0
_SHORTEST_RESERVE_S = 5.0  # for a candidate, whose compilation cannot be interrupted
_REPEATS = 5  # The quickest counts, since another worker on the card can only add time.
_MIN_GAIN = 0.02  # A smaller one may be noise, and the default stays.

logger = logging.getLogger(__name__)


def tune_tiles(
    device: Device,
    layers: Sequence[LoneLayer],
    cache: TileCache,
    on_progress: Callable[[float], None],
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Sets the device's tiles for these layers, from the cache or else by timing them.

    The kinds that take the most time go first. Those that the time limit leaves out keep their
    defaults, and stay out of the cache, so that a later start tunes them.
    """
    kinds = find_kinds(layers)  # This compiles the default tiles, which any start needs.
    cached = cache.read()
    untuned = []
    for kind in kinds:
        if cached.get(kind.name) in kind.candidates:
            device.tuned_tiles[kind.name] = cached[kind.name]
        elif len(kind.candidates) > 1:
            untuned.append(kind)
    if not untuned:
        return

    logger.info("Tuning %d kinds of tile for this GPU, within %g s", len(untuned), TIME_LIMIT_S)
    time_limit = _TimeLimit(clock)
    weights, shares = _weigh_steps(kinds)
    untuned.sort(key=lambda kind: sum(shares[step] for step in kind.steps), reverse=True)
    tuned_count = 0
    for kind in untuned:
        on_progress(max(tuned_count / len(untuned), time_limit.used_fraction()))
        fastest = _fastest_tile(kind, weights, time_limit)
        if fastest is None:
            break
        device.tuned_tiles[kind.name] = fastest
        cache.add(kind.name, fastest)
        tuned_count += 1
    on_progress(1.0)
    left = "" if tuned_count == len(untuned) else " The others are left for the next start."
    logger.info("Tuned %d of %d kinds of tile.%s", tuned_count, len(untuned), left)


class _TimeLimit:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._started_s = clock()
        self._trial_started_s: float | None = None
        self._reserve_s = _SHORTEST_RESERVE_S

    def used_fraction(self) -> float:
        return min(1.0, (self._clock() - self._started_s) / TIME_LIMIT_S)

    def allows_a_trial(self) -> bool:
        """Returns whether there is time for one more trial, as long as the longest so far."""
        now_s = self._clock()
        if self._trial_started_s is not None:
            self._reserve_s = max(self._reserve_s, now_s - self._trial_started_s)
        self._trial_started_s = now_s
        return now_s + self._reserve_s <= self._started_s + TIME_LIMIT_S


def _weigh_steps(kinds: Sequence[Kind]) -> tuple[dict[Step, float], dict[Step, float]]:
    """Returns what a second of each layer's step adds to the model's step, and the layer's share.

    Both are fractions of the model's step, so that a short decode step counts as much as a prompt.
    """
    seconds: dict[Step, float] = defaultdict(float)
    for kind in kinds:
        for step in kind.steps:
            seconds[step] = max(seconds[step], step.seconds(kind.name, kind.candidates[0]))
    model_seconds: dict[str, float] = defaultdict(float)
    for step, step_s in seconds.items():
        model_seconds[step.name] += step.layer.count * step_s
    weights = {step: step.layer.count / model_seconds[step.name] for step in seconds}
    return weights, {step: weights[step] * step_s for step, step_s in seconds.items()}


def _fastest_tile(
    kind: Kind, weights: Mapping[Step, float], time_limit: _TimeLimit
) -> TileConfig | None:
    """Returns the fastest candidate that gives the default's bits, or None if time runs out."""

    def cost(tile: TileConfig) -> float:
        return sum(
            weights[step] * min(step.seconds(kind.name, tile) for _ in range(_REPEATS))
            for step in kind.steps
        )

    default, *others = kind.candidates
    costs: dict[TileConfig, float] = {}
    for tile in others:
        if not time_limit.allows_a_trial():
            return None
        if problem := kind.problem_with(tile):
            logger.info("For %s, %s is dropped: %s.", kind.name, tile, problem)
        else:
            costs[tile] = cost(tile)
    costs[default] = cost(default) * (1 - _MIN_GAIN)
    return min(costs, key=costs.__getitem__)
