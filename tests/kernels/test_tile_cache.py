"""The file in which tuned tiles are kept."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvrelay.kernels.cuda import tile_cache
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tile_cache import TileCache, cache_folder, describe_setup
from kvrelay.kernels.cuda.tiles import TileConfig

pytestmark = pytest.mark.triton

VERSION_1 = (Path(__file__).parent / "data" / "tiles-v1.json").read_text()
SETUP = json.loads(VERSION_1)["tuned_for"]
TILES = {
    "matmul": TileConfig(rows=128, columns=256, warps=8, stages=3),
    "decode attention": TileConfig(rows=16, columns=64, warps=4, stages=2),
}
UNUSABLE = {
    "empty": b"",
    "cut short": VERSION_1[:300].encode(),
    "not text": b"\xff\xfe\x00\xd8\x01",
    "a list": b"[1]",
    "deeply nested": b"[" * 100_000,
    "a later format": VERSION_1.replace('"version": 1', '"version": 2').encode(),
    "another card": VERSION_1.replace("Example", "Other").encode(),
    "a missing field": VERSION_1.replace('"warps": 8,', "").encode(),
    "a float": VERSION_1.replace('"rows": 16', '"rows": 16.0').encode(),
    "tiles in a list": json.dumps(json.loads(VERSION_1) | {"tiles": []}).encode(),
}


def test_version_1_is_written_and_read(tmp_path):
    cache = TileCache(tmp_path / "new", SETUP)
    for kind, tile in TILES.items():
        cache.add(kind, tile)
    assert [path.read_text() for path in (tmp_path / "new").iterdir()] == [VERSION_1]
    assert TileCache(tmp_path / "new", SETUP).read() == TILES


@pytest.mark.parametrize("damage", UNUSABLE)
def test_an_unusable_file_is_reported_and_replaced(tmp_path, caplog, damage):
    cache = TileCache(tmp_path, SETUP)
    cache.path.write_bytes(UNUSABLE[damage])
    assert cache.read() == {}
    assert str(cache.path) in caplog.text
    cache.add("matmul", TILES["matmul"])
    assert cache.read() == {"matmul": TILES["matmul"]}


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = TileCache(tmp_path / "file" / "tiles", SETUP)
    for kind, tile in TILES.items():
        cache.add(kind, tile)
    assert cache.read() == {}
    (warning,) = caplog.messages
    assert "XDG_CACHE_HOME" in warning


def test_workers_that_write_at_once_never_see_a_part_of_a_file(tmp_path, caplog):
    def work(worker):
        cache = TileCache(tmp_path, SETUP)
        for index in range(25):
            cache.add(f"{worker} {index}", TILES["matmul"])
            assert cache.read()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not caplog.messages
    assert len(list(tmp_path.iterdir())) == 1


def test_another_card_dtype_or_kernel_has_another_file(tmp_path, monkeypatch):
    def path_for(device):
        return TileCache(cache_folder(), describe_setup(device)).path

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    devices = [Device("float16"), Device("float16", arch=80), Device("float32")]
    paths = [path_for(device) for device in devices]
    assert path_for(Device("float16")) == paths[0]
    fewer_sources = tile_cache._kernel_sources()[1:]
    monkeypatch.setattr(tile_cache, "_kernel_sources", lambda: fewer_sources)
    paths.append(path_for(devices[0]))
    assert len(set(paths)) == 4
    assert paths[0].parent == tmp_path / "kvrelay" / "tiles"
