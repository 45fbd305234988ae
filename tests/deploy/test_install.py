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
        "Paris" in cluster.generate(QUESTION, max_tokens=8).text
        and cluster.worker("decode")["transfer"]["bytes_received"]
    )


def quick_compiler(folder, *, compiles, refuses="nothing"):
    """Returns the environment for a compiler that saves the time of what a test does not run.

    It really compiles only the library named `compiles`, with little optimization, and makes empty
    ones for the rest. It fails at the flag `refuses`, as an old compiler would.
    """
    script = folder / "compiler"
    script.write_text(f"""#!/bin/sh
case " $* " in
    *" {refuses} "*) exit 1;;
    *" -shared "*) exec c++ "$@";;
    *"._{compiles.removeprefix("cpu-")}/"*) exec c++ "$@" -Og;;
esac
while [ "$1" != -o ]; do shift; done
exec c++ -x c++ -c /dev/null -o "$2"
""")
    script.chmod(0o755)
    return os.environ | {"CC": str(script), "CXX": str(script)}


def kernel_names(files):
    libraries = [Path(name).name for name in files if str(name).endswith(".so")]
    return {library.partition(".")[0].replace("_", "cpu-") for library in libraries}


@pytest.mark.parametrize(
    ("refused_flag", "expected"),
    [("nothing", available_kernels()[0]), ("-mfma", "cpu-portable")],
    ids=["a new compiler", "a compiler without AVX2"],
)
def test_a_build_for_this_host_has_only_the_fastest_kernels(tmp_path, refused_flag, expected):
    environment = quick_compiler(tmp_path, compiles="nothing", refuses=refused_flag)
    build = ["setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    run(sys.executable, *build, cwd=ROOT, env=environment | {"KVRELAY_BUILD_KERNELS": "host"})
    assert kernel_names(tmp_path.rglob("*")) == {expected}


def test_a_wheel_has_every_instruction_set_and_serves_without_redis(source, tmp_path):
    environment = quick_compiler(tmp_path, compiles=available_kernels()[0])
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path]
    run(*pip_wheel, source, env=environment)
    (wheel,) = tmp_path.glob("*.whl")
    every_set = set(NATIVE) if platform.machine() == "x86_64" else {"cpu-portable"}
    assert kernel_names(zipfile.ZipFile(wheel).namelist()) == every_set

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
