"""The fixtures that test files share, and the order in which xdist deals the tests out."""

import functools
import gc
import os
import shutil
import signal
import ssl
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest
import trustme
from hypothesis import settings

from kvrelay.models.files import fetch_settings, fetch_weights
from support.multimodal import save_multimodal
from support.processes import REAL_MODEL, Served
from support.scripted import AGENT_REPLIES, save_agent_model, save_scripted_model
from support.tiny import save_model

# Tests that use one of these fixtures run on one xdist worker, so that its cluster starts once.
SHARED_CLUSTERS = ("served", "scripted", "agent", "keyed")
# These groups start first, so that no xdist worker is left with a long one when the others end.
# Groups that mostly compute alternate with groups that mostly wait.
LONGEST_GROUPS = (
    "test_install",
    "test_fencing",
    "test_parallel",
    "test_families",
    "served",
    "test_gpu_check",
    "test_migration",
    "test_greedy_clients",
    "test_rolling_changes",
    "test_failed_starts",
    "test_serve",
    "test_bursts",
    "test_greedy_requests",
    "scripted",
)
_YOUNG_OBJECTS = 50_000

os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads spin when the cores are shared.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# By default, the collector would walk all of torch and transformers again and again.
gc.set_threshold(_YOUNG_OBJECTS)


def _group_of(item):
    """Returns the name of the tests that this one runs with: its shared cluster, or its file."""
    clusters = [name for name in SHARED_CLUSTERS if name in item.fixturenames]
    return clusters[0] if clusters else item.path.stem


def pytest_collection_modifyitems(config, items):
    def turn(item):
        """Returns when the test's group starts. The quick folders fill the gaps at the end."""
        group = _group_of(item)
        if group in LONGEST_GROUPS:
            return LONGEST_GROUPS.index(group)
        starts_processes = item.path.parent.name in ("deploy", "e2e")
        return len(LONGEST_GROUPS) + (0 if starts_processes else 1)

    if not getattr(config.option, "loadgroup", False):  # xdist sets this in its workers.
        return
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    items.sort(key=turn)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report what was frozen as leaked.


@pytest.fixture(autouse=True)
def same_environment():
    """Restores the environment, in which a NIXL agent sets variables that others must not get."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a function from a name in support.tiny.VARIANTS to that model's folder."""
    return functools.cache(lambda name: save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_multimodal(tmp_path_factory):
    """Gives a function from a name in support.multimodal.MULTIMODAL to that model's folder."""
    return functools.cache(lambda name: save_multimodal(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def llama_copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.fixture(scope="session")
def real_folder():
    folder = fetch_settings(REAL_MODEL)
    fetch_weights(REAL_MODEL, folder)
    return folder


@pytest.fixture(scope="session")
def served():
    """The real model on one prefill and one decode worker, with every prompt handed off."""
    with Served(REAL_MODEL, "--disaggregate", "always", "--kv-cache-tokens", 16384) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_folder):
    """The model of support.scripted, as "m" or "alias". `.sdk` is OpenAI's client for it."""
    import openai  # It takes most of a second, which runs without this fixture are spared.

    flags = ["--disaggregate", "always", "--kv-cache-tokens", 4096]
    with (
        Served(scripted_folder, *flags, "--served-model-name", "m", "alias") as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as cluster.sdk,
    ):
        yield cluster


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"), AGENT_REPLIES)


@pytest.fixture(scope="session")
def agent(agent_folder):
    """A model that gives support.scripted's AGENT_REPLIES in turn, as "m"."""
    flags = ["--disaggregate", "always", "--kv-cache-tokens", 8192, "--served-model-name", "m"]
    with Served(agent_folder, *flags) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def keyed(tiny):
    """A tiny model on one host, with a key, and with markup in its name."""
    flags = ["--api-key=sesame", "--served-model-name=<b>tiny</b>", "--kv-cache-tokens=1024"]
    with Served(tiny("llama"), *flags, key="sesame") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """An authority and its certificate for loopback: as files, as flags and as clients' trust."""
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    files = SimpleNamespace(ca=folder / "ca", cert=folder / "cert", key=folder / "key")
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(files.ca)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    files.flags = ["--ssl-certfile", files.cert, "--ssl-keyfile", files.key]
    files.grpc = grpc.ssl_channel_credentials(files.ca.read_bytes())
    files.context = ssl.create_default_context(cafile=files.ca)
    return files
