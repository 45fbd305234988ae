"""The tuner under the interpreter, on a device whose tiles, timer and clock are scripted."""

import pytest

from kvrelay.graph import ops
from kvrelay.kernels.cuda.tiles import TileConfig
from support.interpreter import interpreted

pytestmark = pytest.mark.triton

DEFAULT, SLOW, FAST, BROKEN, INEXACT, ALIKE = (TileConfig(16, 16, 4, stages) for stages in range(6))
SECONDS = {DEFAULT: 1.0, SLOW: 2.0, FAST: 0.5, BROKEN: 0.1, INEXACT: 0.1, ALIKE: 0.99}


def start(folder, offers, compile_s=0.0):
    """Tunes a layer for each kind in `offers`, which gives its candidates and its count of nodes.

    Returns the tiles in use afterwards, the tiles that were compiled, the progress and the time.
    """
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.lone_layer import LoneLayer, StepSizes
    from kvrelay.kernels.cuda.probe import Probe, random_input
    from kvrelay.kernels.cuda.tile_cache import TileCache
    from kvrelay.kernels.cuda.tuning import tune_tiles

    device = Device("float16")
    launched = []
    compiled = set()
    device.start_timer = lambda: lambda: SECONDS[launched[-1]]

    class Scripted(LoneLayer):
        def run(self, segments):
            tile = device.tile(self.kind, offers[self.kind][0])
            launched.append(tile)
            if tile != DEFAULT:
                compiled.add((self.kind, tile))
            if tile == BROKEN:
                raise RuntimeError("PassManager::run failed")
            rows = super().run(segments)
            if tile == INEXACT and len(rows) > 1:
                rows[-1, -1] = rows[-1, -1].nextafter(rows.new_tensor(99))
            return rows

    layers = []
    for kind, (_, count) in offers.items():
        probe = Probe(ops.Gate(random_input("x", 8), random_input("gate", 1)))
        layers.append(Scripted(probe, device, StepSizes(max_rows=2, max_sequences=1), count))
        layers[-1].kind = kind

    def clock():
        return compile_s * len(compiled)

    progress = []
    tune_tiles(device, layers, TileCache(folder, {"card": "a"}), progress.append, clock)
    in_use = {kind: device.tile(kind, candidates) for kind, (candidates, _) in offers.items()}
    return in_use, compiled, progress, clock()


def test_the_fastest_tile_that_compiles_and_keeps_the_bits_is_chosen_once(tmp_path):
    offers = {
        "a": ([DEFAULT, BROKEN, SLOW, FAST, INEXACT], 1),
        "within noise": ([DEFAULT, ALIKE], 1),
        "no choice": ([DEFAULT], 1),
    }
    chosen = {"a": FAST, "within noise": DEFAULT, "no choice": DEFAULT}
    in_use, _, progress, _ = interpreted(start, tmp_path, offers)
    assert in_use == chosen
    assert progress == [0, 0.5, 1]
    assert interpreted(start, tmp_path, offers)[:3] == (chosen, set(), [])


def test_the_costliest_kinds_go_first_and_the_next_start_tunes_the_rest(tmp_path):
    offers = {f"{count} nodes": ([DEFAULT, FAST], count) for count in (1, 30, 2)}
    in_use, _, _, took_s = interpreted(start, tmp_path, offers, 25.0)
    assert in_use == {"1 nodes": DEFAULT, "30 nodes": FAST, "2 nodes": FAST}
    assert took_s <= 60
    in_use, compiled, _, _ = interpreted(start, tmp_path, offers, 25.0)
    assert set(in_use.values()) == {FAST}
    assert compiled == {("1 nodes", FAST)}


def test_a_damaged_cache_or_a_tile_that_is_not_offered_is_tuned_again(tmp_path):
    interpreted(start, tmp_path, {"a": ([DEFAULT, FAST], 1)})
    offers = {"a": ([DEFAULT, SLOW], 1)}
    tuned_again = ({"a": DEFAULT}, {("a", SLOW)})
    assert interpreted(start, tmp_path, offers)[:2] == tuned_again
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text()[:50])
    assert interpreted(start, tmp_path, offers)[:2] == tuned_again
    assert interpreted(start, tmp_path, offers)[1] == set()
