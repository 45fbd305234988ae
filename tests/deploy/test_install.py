"""Installs made as users make them, run from outside the checkout."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from kvrelay.kernels.choice import NATIVE, available_kernels
from support.processes import REAL_MODEL, Served

ROOT = Path(__file__).parents[2]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.fixture
def source(tmp_path):
    """A repository of the files that git knows, as they are now."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    copy = tmp_path / "source"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "copy"]):
        run(*git, *step)
    return copy


def install(what, folder, env=None):
    """Into a new environment that borrows the dependencies, and not kvrelay, from this one."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-cache-dir", what, env=os.environ | (env or {}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return [folder / "bin/kvrelay"]


def answers(cluster):
    return (
        "Paris" in cluster.generate(QUESTION).text
        and cluster.worker("decode")["transfer"]["bytes_received"]
    )


def build_wheel(source, folder, unknown_flag="none", **environment):
    """Returns the wheel and its kernels' names. The compiler does not optimize, to be quick."""
    compiler = folder / "compiler"
    refusal = f'case " $* " in *" {unknown_flag} "*) exit 1;; esac'
    compiler.write_text(f'#!/bin/sh\n{refusal}\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    environment = os.environ | {"CC": str(compiler), "CXX": str(compiler)} | environment
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder]
    run(*pip_wheel, source, env=environment)
    (wheel,) = folder.glob("*.whl")
    libraries = [Path(name).name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name]
    return wheel, {library.partition(".")[0].replace("_", "cpu-") for library in libraries}


def test_a_build_for_this_host_falls_back_to_kernels_that_compile(source, tmp_path):
    """The compiler refuses the flag that AVX2 and AVX-512 need."""
    _, kernels = build_wheel(source, tmp_path, "-mfma", KVRELAY_BUILD_KERNELS="host")
    assert kernels == {"cpu-portable"}


def test_a_build_for_this_host_has_only_the_kernels_that_it_would_use(source, tmp_path):
    _, kernels = build_wheel(source, tmp_path, KVRELAY_BUILD_KERNELS="host")
    assert kernels == {available_kernels()[0]}


def test_a_wheel_has_every_instruction_set_and_serves_without_redis(source, tmp_path):
    wheel, kernels = build_wheel(source, tmp_path)
    assert kernels == (set(NATIVE) if platform.machine() == "x86_64" else {"cpu-portable"})
    command = install(wheel, tmp_path / "env")
    shutil.rmtree(source)
    options = {"command": command, "cwd": tmp_path, "env": {"PATH": str(tmp_path)}}
    with Served(REAL_MODEL, "--kv-cache-tokens", 1024, **options) as cluster:
        assert answers(cluster)
        assert cluster.worker("decode")["kernels"].startswith("cpu-")
        assert cluster.cluster()["redis"] == "none"
        assert "runs without Redis" in cluster.process.output


def test_a_git_url_installs_without_a_compiler_and_says_that_it_is_slow(source, tmp_path):
    no_compiler = {"CC": "/nonexistent/cc", "CXX": "/nonexistent/c++"}
    command = install(f"git+file://{source}", tmp_path / "env", no_compiler)
    with Served(REAL_MODEL, "--kv-cache-tokens", 1024, command=command, cwd=tmp_path) as cluster:
        assert answers(cluster)
        assert cluster.worker("decode")["kernels"] == "reference"
        assert cluster.process.output.count("the slow path") == 1


def test_the_oldest_versions_that_are_allowed_install_together():
    """But for the packages that would bring CUDA's libraries, or are as large."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    floors = [
        requirement.replace(">=", "==")
        for requirement in (*project["dependencies"], *extras["otel"], *extras["vllm-grpc"])
        if not requirement.startswith(("torch", "nixl"))
    ]
    resolve = ["install", "--dry-run", "--ignore-installed", "--only-binary=:all:", "--quiet"]
    run(sys.executable, "-m", "pip", *resolve, *floors)


def test_without_any_way_to_get_redis_the_install_command_is_named(tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / "tail").symlink_to(shutil.which("tail"))
    result = subprocess.run(
        [ROOT / "scripts/get-redis.sh"],
        cwd=tmp_path,
        env={"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "apt-get install redis-server" in result.stderr
