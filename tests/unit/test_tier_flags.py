"""The flags of the host tier, the disk tier and audits, and which workers exchange KV."""

import shlex

import pytest

from kvrelay.cli import flags
from kvrelay.config.commands import DecodeConfig, PrefillConfig, RouterConfig
from kvrelay.launch import checks
from kvrelay.launch.display import Display
from kvrelay.launch.private_cluster import _private_config
from kvrelay.launch.spawn import service_command

GIB = 1 << 30


def parsed(line, command="serve"):
    return flags.parse([command, "m", *shlex.split(line)])


def misuse(capsys, line):
    with pytest.raises(SystemExit) as ended:
        parsed(line)
    assert ended.value.code == 2
    return capsys.readouterr().err.splitlines()[0]


@pytest.mark.parametrize(
    ("text", "size"), [("64", 64 * GIB), ("0.5", GIB // 2), ("512M", GIB // 2), ("None", 0)]
)
def test_the_host_tier_is_given_in_gib_or_with_a_unit(text, size):
    assert parsed(f"--kv-offloading-size {text}").host_tier_bytes == size


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--kv-disk-cache-size 5", "--kv-disk-cache-size needs a folder"),
        ("--kv-disk-cache ''", "the folder's name is empty"),
        ("--kv-disk-cache file:///data/kv", "is not the path of a folder"),
        ("--kv-disk-cache ~no-such-user/kv", "a home folder that is not known"),
        ("--kv-disk-cache kv --kv-disk-cache-size 0", "'0' is not a number of GiB from 0.001"),
        ("--kv-offloading-size 10000000000", "is not a number of GiB from 0 to 1,048,576"),
        ("--kv-offloading-size -1", "is not a number of GiB"),
        ("--colocated --prefill-workers 1", "contradict each other"),
        ("--audit-fraction 5%", "'5%' is not a number from 0 to 1"),
        (
            """--kv-transfer-config '{"kv_connector": "LMCacheConnectorV1"}'""",
            "use --kv-offloading-size GIB and --kv-disk-cache DIR",
        ),
    ],
)
def test_a_wrong_flag_is_explained(capsys, line, cause):
    assert cause in misuse(capsys, line)


@pytest.mark.parametrize(("given", "meant"), [("kv", "work/kv"), ("~/kv", "home/kv")])
def test_a_child_in_another_folder_gets_the_same_disk_cache(tmp_path, monkeypatch, given, meant):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    worker = parsed(f"--kv-disk-cache={given}").extract(PrefillConfig)
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/elsewhere")
    assert flags.parse(service_command(worker, launcher=[])).kv_disk_cache == str(tmp_path / meant)


@pytest.mark.parametrize("command", [["serve"], ["run-batch", "-i", "in", "-o", "out"]])
def test_a_config_file_reaches_the_workers_and_the_router(tmp_path, command):
    path = tmp_path / "config.yaml"
    path.write_text(
        "kv-offloading-size: 2\nkv_disk_cache: /kv\nkv-disk-cache-size: 3\naudit-fraction: 1e-2\n"
    )
    config = flags.parse([*command, "m", "--config", str(path)])
    for kind in (PrefillConfig, DecodeConfig):
        worker = config.extract(kind)
        assert (worker.host_tier_bytes, worker.disk_tier_bytes) == (2 * GIB, 3 * GIB)
    assert config.extract(RouterConfig, worker=["a:1"]).audit_fraction == 0.01


def test_a_batchs_new_key_does_not_hide_the_disk_cache_of_an_earlier_run():
    config = _private_config(parsed("-i in -o out --kv-disk-cache /kv", "run-batch"), key="new")
    assert config.kv_disk_cache == "/kv" and config.share_cache_across_keys


def test_tiers_without_prefix_caching_are_turned_off_with_a_notice(capsys):
    config = parsed("--no-enable-prefix-caching --kv-offloading-size 4 --kv-disk-cache /kv")
    assert (config.host_tier_bytes, config.kv_disk_cache) == (0, None)
    notices = capsys.readouterr().err
    assert "--kv-offloading-size has no effect" in notices
    assert "--kv-disk-cache has no effect" in notices


def test_vllms_ways_to_offload_start_and_point_to_the_tiers(capsys, monkeypatch):
    assert parsed("--kv-offloading-backend native --kv-offloading-size 8").host_tier_bytes
    assert "--kv-offloading" not in capsys.readouterr().err

    monkeypatch.setenv("LMCACHE_LOCAL_DISK", "file:///kv")
    config = parsed("--kv-offloading-backend lmcache --kv-offloading-size 8 --swap-space 4")
    assert config.host_tier_bytes == 8 * GIB
    notices = capsys.readouterr().err.splitlines()
    assert ["--kv-offloading-size" in notice for notice in notices] == [True, True, True]


def test_colocated_workers_exchange_kv_if_there_are_two_and_nixl_starts(tiny, monkeypatch, capsys):
    def transfers_kv(decode_workers, flag="--prefill-workers=0"):
        words = [flag, f"--decode-workers={decode_workers}"]
        config = flags.parse(["serve", str(tiny("llama")), "--port=0", "--grpc-port=0", *words])
        return checks.check(config, Display()).transfers_kv

    assert not transfers_kv(1)
    assert not transfers_kv(2, "--colocated")
    assert transfers_kv(2)
    assert "NIXL" not in capsys.readouterr().err
    monkeypatch.setenv("UCX_TLS", "no-such-transport")
    assert not transfers_kv(2)
    assert "will not fetch KV from each other" in capsys.readouterr().err
