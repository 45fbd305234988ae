"""What the memory plan makes of the host tier and the disk tier."""

import shlex
from pathlib import Path

import pytest

from kvrelay.cli import flags
from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.pages import PageKey
from kvrelay.errors import StartError
from kvrelay.launch.planning import notes, read_plan_inputs
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.preflight.memory.advice import suggestions
from kvrelay.preflight.memory.disk import disk_room
from kvrelay.preflight.memory.hardware import Hardware
from kvrelay.preflight.memory.host import GIB, DiskRoom, HostMemory
from kvrelay.preflight.memory.plan import Planner
from kvrelay.preflight.memory.worker import size_worker
from kvrelay.tiers.disk.store import DiskStore
from support.reports import plan_output, planned
from support.shapes import save_shape

QWEN_TOKEN_BYTES = 28 * 8 * 256 * 2


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_shape(tmp_path_factory.mktemp("qwen"), "qwen3-0.6b")


@pytest.fixture(scope="module")
def planner(qwen):
    model = describe_model(qwen)
    return Planner(model, open_weights(model, dummy=True), None)


def host(usable_gib, disk=None):
    return Hardware(host=HostMemory(int(usable_gib * GIB)), disk=disk)


def plan_on(planner, hardware, line):
    device = [] if hardware.gpus else ["--device=cpu"]
    config = flags.parse(["serve", "m", *device, *shlex.split(line)])
    return planner.settle(read_plan_inputs(config, hardware))


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_worker_has_one_host_tier_however_many_ranks_it_has(qwen, ranks):
    words = [qwen, "--gpus=4xH100", "-tp", ranks]
    tiers = ["--kv-offloading-size=14", "--kv-disk-cache=/kv", "--kv-disk-cache-size=70"]
    report = planned(*words, *tiers)
    worker = report["workers"]["decode"]["tiers"]
    assert worker["host_tokens"] == 14 * GIB // QWEN_TOKEN_BYTES
    assert worker["disk_tokens"] == pytest.approx(70 * GIB / QWEN_TOKEN_BYTES, rel=0.01)
    added_bytes = report["host_bytes"] - planned(*words)["host_bytes"]
    assert added_bytes == report["tier_bytes"] == 2 * (14 * GIB + worker["overhead_bytes"])
    assert 0 < worker["overhead_bytes"] < GIB / 2
    assert report["disk_cache"]["limit_bytes"] == 70 * GIB
    assert f"{worker['host_tokens']:,}" in plan_output(*words, *tiers)[1]


def test_every_rank_needs_memory_for_the_names_of_all_files(qwen):
    def overhead_bytes(ranks):
        words = ["--gpus=4xH100", "-tp", ranks, "--kv-disk-cache=/kv", "--kv-disk-cache-size=9000"]
        return planned(qwen, *words)["workers"]["decode"]["tiers"]["overhead_bytes"]

    assert overhead_bytes(2) - overhead_bytes(1) > 200e6  # The folder has a million files.


def test_a_large_disk_is_bounded_by_its_number_of_files(planner):
    def tiers(size_gib):
        line = f"--kv-disk-cache /kv --kv-disk-cache-size {size_gib}"
        return plan_on(planner, host(64), line).tiers["decode"]

    assert tiers(10_000) == tiers(100_000)
    assert tiers(10_000).disk_tokens == 1_000_000 * 16


def test_default_pools_on_the_cpu_leave_room_for_the_host_tier(planner):
    without = plan_on(planner, host(12), "--prefill-workers 1")
    tiered = plan_on(planner, host(12), "--prefill-workers 1 --kv-offloading-size 3")
    assert tiered.fits and tiered.host_bytes <= 12 * GIB
    assert tiered.sizes["decode"].kv_bytes < without.sizes["decode"].kv_bytes - 2 * GIB


@pytest.mark.parametrize(
    "hardware", [host(32), Hardware(2, 80 * GIB, "large", HostMemory(32 * GIB, 40 * GIB))]
)
def test_a_host_tier_that_is_too_large_gets_the_largest_size_that_costs_nothing(planner, hardware):
    line = "--max-model-len 4096 --prefill-workers 1 --kv-offloading-size"
    plan = plan_on(planner, hardware, f"{line} 64")
    (problem,) = plan.problems
    assert "for KV tiers of 2 workers" in problem and str(hardware.host) in problem
    (advice,) = suggestions(planner, plan)
    size_gib = int(advice.removeprefix("--kv-offloading-size ").removesuffix(" fits."))
    assert plan_on(planner, hardware, f"{line} {size_gib}").context_tokens == 4096
    larger = plan_on(planner, hardware, f"{line} {size_gib + 1}")
    assert not larger.fits or larger.context_tokens < 4096


def test_a_folder_in_memory_counts_once_and_only_for_what_it_will_grow_by(planner):
    line = "--prefill-workers 1 --kv-cache-tokens 4096 --kv-disk-cache /kv"

    def plan_with(**room):
        return plan_on(planner, host(16, DiskRoom(**room)), line)

    on_disk = plan_with(free_bytes=100 * GIB)
    half_full = plan_with(free_bytes=100 * GIB, held_bytes=12 * GIB, in_memory=True)
    assert half_full.fits and half_full.host_bytes - on_disk.host_bytes == 8 * GIB
    empty = plan_with(free_bytes=100 * GIB, in_memory=True)
    assert "is on a tmpfs, which is memory" in empty.problems[0]
    assert suggestions(planner, empty)[0].startswith("--kv-disk-cache-size ")


def test_a_disk_that_is_too_small_costs_one_note(planner):
    def notes_with(**room):
        plan = plan_on(planner, host(64, DiskRoom(**room)), "--kv-disk-cache /kv")
        assert plan.fits
        return notes(planner, plan)

    assert notes_with(free_bytes=5 * GIB, held_bytes=15 * GIB) == []
    assert notes_with(free_bytes=0, held_bytes=15 * GIB) == [
        "/kv has room for 15.0 GiB, so the disk cache will stay below its limit of 20.0 GiB."
    ]


def test_only_the_caches_own_files_count_as_held_and_looking_creates_nothing(tmp_path):
    folder = tmp_path / "new" / "kv"
    assert disk_room(str(folder)).is_writable and not folder.parent.exists()
    store = DiskStore(folder, GIB, identity={}, page_bytes=[10_000])
    assert store.write({PageKey(0, b"hash"): bytes(10_000)})
    store.close()
    (page,) = folder.glob("*/*")
    (folder / "other").write_bytes(bytes(50_000))
    assert disk_room(str(folder)).held_bytes == page.stat().st_size


def test_a_tmpfs_is_known_through_a_link(tmp_path):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is not a tmpfs here")
    (tmp_path / "link").symlink_to("/dev/shm")
    assert disk_room(str(tmp_path / "link" / "kv")).in_memory
    assert not disk_room("/proc/kv").in_memory


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_offloading_size": 0.001}, "--kv-offloading-size is too little.*at least 0.002"),
        ({"kv_disk_cache": "kv", "kv_disk_cache_size": 0.001}, "--kv-disk-cache-size is too"),
        ({"kv_disk_cache": f"{__file__}/kv"}, "needs a folder, and .*tiers.py is a file"),
        ({"kv_offloading_size": 100_000}, "Not enough memory.* for KV tiers"),
    ],
)
def test_a_lone_worker_refuses_a_tier_that_cannot_work(planner, options, cause):
    weights = open_weights(planner.model, dummy=True)
    with pytest.raises(StartError, match=cause):
        size_worker(planner.model, EngineOptions(device="cpu", **options), weights)


def test_a_worker_of_serve_restarts_though_its_folder_has_become_a_file(planner):
    options = EngineOptions(device="cpu", kv_disk_cache=__file__, kv_cache_tokens=64)
    weights = open_weights(planner.model, dummy=True)
    assert size_worker(planner.model, options.with_changes(fitted_context=64), weights).pages
