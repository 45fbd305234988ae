"""Finds the tiles that a layer's steps ask for, and runs those steps with each candidate."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from kvrelay.graph.cache_specs import PAGE_TOKENS, PROMPT_CHUNK_TOKENS
from kvrelay.kernels.cuda.backend import DummySegment
from kvrelay.kernels.cuda.lone_layer import LoneLayer, doubling, have_same_bits
from kvrelay.kernels.cuda.probe import VOCABULARY
from kvrelay.kernels.cuda.tiles import TileConfig, cdiv

_SHORTEST_PROMPT_TOKENS = 32
_MAX_CAUSE_CHARS = 200


@dataclass(frozen=True, eq=False)
class Step:
    """A step of one layer. Run twice in a row, it gives the same result."""

    layer: LoneLayer
    name: str  # Steps of different layers that have the same name make up a step of the model.
    segments: Sequence[DummySegment]

    def run(self, kind: str = "", tile: TileConfig | None = None) -> Tensor:
        """Launches the step with this tile for this kind, and the default for all other kinds."""
        return self._run(kind, tile, before_kind=lambda: None)

    def seconds(self, kind: str, tile: TileConfig) -> float:
        """Returns the device's time from the first launch of this kind to the end of the step."""
        timers: list[Callable[[], float]] = []

        def start_timer_once() -> None:
            if not timers:
                timers.append(self.layer.device.start_timer())

        self._run(kind, tile, before_kind=start_timer_once)
        (stop_timer,) = timers
        return stop_timer()

    def offers(self) -> dict[str, Sequence[TileConfig]]:
        """Runs the step, and returns the candidates of each kind, in the order of the launches."""
        offers: dict[str, Sequence[TileConfig]] = {}

        def record(kind: str, candidates: Sequence[TileConfig]) -> TileConfig:
            offers.setdefault(kind, candidates)
            return candidates[0]

        with self.layer.device.picking_tiles(record):
            self.layer.run(self.segments)
        return offers

    def _run(self, kind: str, tile: TileConfig | None, before_kind: Callable[[], None]) -> Tensor:
        def pick(asked_kind: str, candidates: Sequence[TileConfig]) -> TileConfig:
            if asked_kind != kind:
                return candidates[0]
            before_kind()
            return tile if tile is not None and tile in candidates else candidates[0]

        with self.layer.device.picking_tiles(pick):
            return self.layer.run(self.segments)


@dataclass
class Kind:
    """A choice of tile, and the steps that it matters to. The first candidate is the default."""

    name: str
    candidates: Sequence[TileConfig]
    steps: list[Step] = field(default_factory=list)

    def problem_with(self, tile: TileConfig) -> str:
        """Compiles a candidate. Returns why it cannot stand in for the default, or else ""."""
        for step in self.steps:
            expected = step.run().clone()
            try:
                got = step.run(self.name, tile)
            except Exception as error:  # Triton's passes and ptxas raise errors of many types.
                cause = " ".join(str(error).split())[-_MAX_CAUSE_CHARS:]
                return f"it does not compile or launch ({type(error).__name__}: {cause})"
            if not have_same_bits(got, expected):
                return f"it changes bits in {step.name}"
        return ""


def find_kinds(layers: Sequence[LoneLayer]) -> list[Kind]:
    """Runs decode steps and prompts of all sizes, and returns the kinds that they ask for."""
    kinds: dict[str, Kind] = {}
    for layer in layers:
        _fill_cache(layer)
        for step in _steps(layer):
            for name, candidates in step.offers().items():
                kinds.setdefault(name, Kind(name, candidates)).steps.append(step)
    return list(kinds.values())


def _steps(layer: LoneLayer) -> Iterator[Step]:
    sizes = layer.sizes
    for sequences in doubling(1, min(sizes.max_sequences, sizes.max_rows)):
        length = PROMPT_CHUNK_TOKENS if layer.has_state else sizes.context_of_each(sequences)
        segments = [
            layer.segment(length - 1, [token], _pages(layer, index, length), is_reply=True)
            for index, token in enumerate(_random_tokens(sequences))
        ]
        yield Step(layer, f"a decode step of {sequences}", segments)
    for length in doubling(_SHORTEST_PROMPT_TOKENS, sizes.max_rows):
        prompt = layer.segment(0, _random_tokens(length), _pages(layer, 0, length), is_reply=False)
        yield Step(layer, f"a prompt of {length}", [prompt])


def _pages(layer: LoneLayer, sequence: int, length: int) -> Sequence[int]:
    """Gives each sequence pages of its own. A state is written beside the one that is read."""
    pages_each = 2 if layer.has_state else cdiv(length, PAGE_TOKENS)
    return layer.pages[sequence * pages_each : (sequence + 1) * pages_each]


def _fill_cache(layer: LoneLayer) -> None:
    """Runs prompts over all that decode steps read. Any order of sums would agree on zeros."""
    sizes = layer.sizes
    if layer.has_state:
        tables = [[page, page] for page in layer.pages[: 2 * sizes.max_sequences : 2]]
        tokens = _random_tokens(len(tables) * PAGE_TOKENS)
        prompts = [
            layer.segment(0, tokens[index :: len(tables)], table, is_reply=False)
            for index, table in enumerate(tables)
        ]
        layer.run(prompts)
    elif layer.group:
        pages_each = sizes.context_of_each(1) // PAGE_TOKENS
        for first in range(0, len(layer.pages), pages_each):
            pages = layer.pages[first : first + pages_each]
            tokens = _random_tokens(len(pages) * PAGE_TOKENS, seed=first)
            layer.run([layer.segment(0, tokens, pages, is_reply=False)])


def _random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(VOCABULARY), k=count)
