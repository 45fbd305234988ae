"""The disk store among processes that race, die and stop, and on full and read-only mounts."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from support.disk_stores import bytes_on_device, files, fill, key, keys, open_store, served, write
from support.namespaces import after_mounting

LIMIT = 1 << 20
PRELUDE = """
import logging, os, random, signal, subprocess, sys
from kvrelay.tiers.disk import store as store_module
from kvrelay.tiers.disk.page_file import PageFiles
from support.disk_stores import *

folder = sys.argv[1]
store_module.RETRY_S = 0
logging.basicConfig(stream=sys.stdout, format="%(message)s")

def remount(options):
    subprocess.run(["mount", "-o", f"remount,bind,{options}", folder], check=True)
"""


@contextmanager
def running(script, *arguments, prefix=()):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [*prefix, sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def log_on_a_small_mount(script, folder):
    prefix = after_mounting(f"mount -t tmpfs -o size=1m cache {folder}")
    with running(script, folder, prefix=prefix) as process:
        lines = process.stdout.read().splitlines()
        assert process.wait() == 0
    return lines


def wait_until_stopped(process):
    _, status = os.waitpid(process.pid, os.WUNTRACED)
    assert os.WIFSTOPPED(status)


STOPS_IN_A_WRITE = f"""
def write_and_stop(*arguments, write=PageFiles.write):
    write(*arguments)
    os.kill(os.getpid(), signal.SIGSTOP)

PageFiles.write = write_and_stop
assert write(open_store(folder, {LIMIT}), key(99, group=1))
"""


def test_a_stopped_writer_holds_up_nobody_and_keeps_its_room(tmp_path):
    with (
        running(STOPS_IN_A_WRITE, tmp_path) as writer,
        closing(open_store(tmp_path, LIMIT)) as store,
    ):
        wait_until_stopped(writer)
        assert not write(store, key(99, group=1))
        fill(store, keys(10, group=1))
        assert served(store, keys(100, group=1)) == keys(7, 10, group=1)
        assert bytes_on_device(tmp_path) <= LIMIT
        writer.send_signal(signal.SIGCONT)
        assert writer.wait() == 0
        assert served(store, [key(99, group=1)])


@pytest.mark.parametrize("next_step", ["a start", "the same page", "other pages"])
def test_what_a_killed_writer_leaves_is_never_served_and_goes(tmp_path, caplog, next_step):
    with closing(open_store(tmp_path, LIMIT)) as store:
        store.changes()
        with running(STOPS_IN_A_WRITE, tmp_path) as writer:
            wait_until_stopped(writer)
        assert [path.suffix for path in files(tmp_path)] == [".part"]
        assert store.changes() == ([], [])
        if next_step == "a start":
            with closing(open_store(tmp_path, LIMIT)) as restarted:
                restarted.changes()
        elif next_step == "the same page":
            fill(store, [key(99, group=1)])
        else:
            fill(store, keys(10, group=1))
    assert ".part" not in [path.suffix for path in files(tmp_path)]
    assert not caplog.messages


WRITES_FOR_GOOD = f"""
store = open_store(folder, {LIMIT}, model=sys.argv[2])
generator = random.Random(sys.argv[3])
pages = keys(100) + keys(20, group=1)
write(store, key(0))
print("writing", flush=True)
while True:
    write(store, *generator.sample(pages, 3))
    served(store, generator.sample(pages, 1))
"""


def test_the_limit_holds_at_any_moment_and_kills_leave_only_right_pages(tmp_path, caplog):
    with ExitStack() as stack:
        writers = [
            stack.enter_context(running(WRITES_FOR_GOOD, tmp_path, model, seed))
            for seed, model in enumerate(["a model", "a model", "another"])
        ]
        assert all(writer.stdout.readline() == "writing\n" for writer in writers)
        moments = set()
        while len(moments) < 150:
            for writer in writers:
                writer.send_signal(signal.SIGSTOP)
            for writer in writers:
                wait_until_stopped(writer)
            assert bytes_on_device(tmp_path) <= LIMIT
            moments.add(tuple(files(tmp_path)))
            for writer in writers:
                writer.send_signal(signal.SIGCONT)
            os.sched_yield()
        for writer in writers:
            writer.kill()
            assert writer.stdout.read() == ""  # It has logged nothing.
    with closing(open_store(tmp_path, LIMIT)) as store:
        listed = store.changes().added
        assert served(store, listed) == listed
    assert {path.suffix for path in files(tmp_path)} == {".page"}
    assert not caplog.messages


def test_a_read_only_store_serves_its_hits_and_recovers(tmp_path):
    script = """
fill(open_store(folder), keys(3))
remount("ro")
store = open_store(folder)
assert served(store, sorted(store.changes().added)) == keys(3)
store.touch(keys(3))
assert not any(write(store, page) for page in keys(3, 9))
assert served(store, keys(9)) == keys(3)
remount("rw")
fill(store, keys(3, 9))
"""
    (line,) = log_on_a_small_mount(script, tmp_path)
    assert "read-only file system" in line


def test_wrong_pages_that_cannot_be_removed_are_not_served_and_go_later(tmp_path):
    script = """
store = open_store(folder)
fill(store, keys(3))
remount("ro")
store.drop_all()
assert not served(store, keys(3))
assert sorted(store.changes().removed) == keys(3)
remount("rw")
store.changes()
assert not files(folder)
"""
    (line,) = log_on_a_small_mount(script, tmp_path)
    assert "has wrong pages" in line


def test_a_full_file_system_takes_pages_again_once_it_has_room(tmp_path):
    script = """
store = open_store(folder)
store.changes()
with open(f"{folder}/other", "wb") as file:
    file.write(bytes(1 << 20))
assert not any(write(store, page) for page in keys(5))
assert not files(folder)
os.unlink(f"{folder}/other")
fill(store, keys(5))
"""
    (line,) = log_on_a_small_mount(script, tmp_path)
    assert "is full" in line


def test_a_file_system_smaller_than_the_limit_keeps_the_newest_pages_and_some_room(tmp_path):
    script = """
store = open_store(folder)
fill(store, keys(200))
assert served(store, keys(150, 200)) == keys(150, 200)
assert os.statvfs(folder).f_bavail > 0
subprocess.run(f"cat /dev/zero > {folder}/other 2> /dev/null", shell=True)
fill(store, keys(200, 250))
"""
    (line,) = log_on_a_small_mount(script, tmp_path)
    assert "nearly full" in line


def test_a_write_that_is_cut_short_leaves_nothing(tmp_path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
store = open_store(folder)
assert not any(write(store, page) for page in keys(3) + keys(3, group=1))
assert not files(folder)
"""
    with running(script, tmp_path) as process:
        (line,) = process.stdout.read().splitlines()
        assert process.wait() == 0
    assert "only part of a page" in line
