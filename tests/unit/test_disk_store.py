"""The disk store within one process: its format, its limit, and damage to its folder."""

import errno
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvrelay.tiers.disk import folder as folder_module
from kvrelay.tiers.disk import store as store_module
from kvrelay.tiers.disk.page_file import PageFiles
from kvrelay.tiers.disk.store import SUBFOLDER
from support.disk_stores import (
    PAGE_BYTES,
    SMALL_FILE_BYTES,
    bytes_on_device,
    content,
    files,
    fill,
    key,
    keys,
    open_store,
    served,
    write,
)

FIXTURE = Path(__file__).parent / "data" / "disk-cache-v1"
FIXTURE_PAGE_BYTES = (100, 4090)
ROOM_FOR_TEN = 10 * SMALL_FILE_BYTES + (44 << 10)  # The rest is for the folder itself.
OTHER_USER = 54_321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(store_module, "RETRY_S", 0)


@pytest.fixture
def new_store(tmp_path):
    """Gives a function that opens a further store on `tmp_path`."""
    stores = []

    def new(*arguments, folder=tmp_path, **options):
        stores.append(open_store(folder, *arguments, **options))
        return stores[-1]

    yield new
    for store in stores:
        store.close()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_pages_outlast_their_store(new_store, caplog):
    pages = keys(3) + keys(3, group=1)
    fill(new_store(), pages)
    store = new_store()
    assert sorted(store.changes().added) == pages
    assert store.changes() == ([], [])
    assert served(store, [*pages, key(99)]) == pages
    assert not caplog.messages


def test_a_buffer_need_not_be_aligned(new_store):
    page = key(1, group=1)
    store = new_store()
    assert store.write({page: memoryview(b"x" + content(page))[1:]})
    buffer = memoryview(bytearray(1 + PAGE_BYTES[1]))[1:]
    assert store.read_into(page, buffer)
    assert buffer == content(page)


def test_version_1_is_read_and_written_as_it_was_released(new_store, tmp_path):
    pages = {key(7, group): content(key(7))[:size] for group, size in enumerate(FIXTURE_PAGE_BYTES)}
    old = new_store(folder=shutil.copytree(FIXTURE, tmp_path / "a"), page_bytes=FIXTURE_PAGE_BYTES)
    new = new_store(folder=tmp_path / "b", page_bytes=FIXTURE_PAGE_BYTES)
    assert sorted(old.changes().added) == list(pages)
    for page, data in pages.items():
        buffer = bytearray(len(data))
        assert old.read_into(page, buffer)
        assert buffer == data
        assert new.write({page: data})
    written = {path.name: path.read_bytes() for path in files(tmp_path / "b")}
    assert written == {path.name: path.read_bytes() for path in files(FIXTURE)}


@pytest.mark.parametrize(
    "other",
    [
        {"model": "another"},
        {"arithmetic": "cpu-avx2, revision 2"},
        {"rank": "0 of 2"},
        {"page_bytes": (PAGE_BYTES[0], 8)},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_identity_finds_no_page_even_in_a_renamed_file(new_store, tmp_path, other):
    fill(new_store(), [key(1)])
    (theirs,) = files(tmp_path)
    store = new_store(**other)
    assert store.changes() == ([], [])
    assert not served(store, [key(1)])
    fill(store, [key(1)])
    (ours,) = set(files(tmp_path)) - {theirs}
    theirs.replace(ours)
    assert not served(store, [key(1)])


def test_a_page_that_is_there_is_not_written_again(new_store, tmp_path):
    fill(new_store(), [key(1)])
    before = files(tmp_path)[0].stat()
    fill(new_store(), [key(1)])
    assert files(tmp_path)[0].stat().st_ctime_ns == before.st_ctime_ns


def test_a_store_learns_what_the_others_add_and_remove(new_store):
    watcher = new_store()
    writer = new_store(ROOM_FOR_TEN)
    watcher.changes()
    fill(writer, keys(10))
    assert watcher.changes() == (keys(10), [])
    fill(writer, keys(10, 12))
    assert watcher.changes() == (keys(10, 12), keys(2))


def test_a_store_that_has_missed_events_lists_the_folder_again(new_store, tmp_path):
    queue_length = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if queue_length > 100_000:
        pytest.skip("this kernel's queue takes too long to fill")
    watcher = new_store()
    fill(watcher, keys(2))
    watcher.changes()
    there = tmp_path / SUBFOLDER / "there"
    there.touch()
    for _ in range(queue_length // 4 + 1):
        there.rename(there.with_name("back")).rename(there)
    files(tmp_path)[1].unlink()
    fill(new_store(), [key(2)])
    assert watcher.changes() == ([key(2)], [key(0)])


def test_the_least_recently_used_page_goes_whoever_used_it(new_store):
    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(11))
    new_store().touch([key(1)])
    fill(store, [key(11)])
    assert served(store, keys(12)) == [key(1), *keys(3, 12)]


@pytest.mark.parametrize("written_before_the_touch", [10, 4, 0])
def test_a_prefix_outlasts_its_continuation(new_store, written_before_the_touch):
    store = new_store(ROOM_FOR_TEN)
    prompt = keys(10)
    fill(store, prompt[:written_before_the_touch])
    store.touch(prompt)
    fill(store, prompt[written_before_the_touch:])
    fill(new_store(ROOM_FOR_TEN), keys(100, 107))
    assert served(store, prompt) == prompt[:3]


def test_a_page_from_the_future_does_not_stay_for_good(new_store, tmp_path):
    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(10))
    os.utime(files(tmp_path)[5], (2**32, 2**32))
    fill(store, keys(10, 20))
    assert not served(store, keys(10))


def test_an_old_models_pages_make_room_for_a_new_one(new_store, tmp_path):
    fill(new_store(ROOM_FOR_TEN, model="old"), keys(10))
    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(10))
    assert served(store, keys(10)) == keys(10)
    assert len(files(tmp_path)) == 10


def test_a_lowered_limit_holds_from_the_start(new_store, tmp_path):
    fill(new_store(), keys(30))
    assert sorted(new_store(ROOM_FOR_TEN).changes().added) == keys(20, 30)
    assert bytes_on_device(tmp_path) <= ROOM_FOR_TEN


def test_the_limit_counts_the_blocks_of_tiny_pages_and_of_the_folder(new_store, tmp_path):
    limit = 2 << 20
    store = new_store(limit, page_bytes=[10])
    assert len(store.write(dict.fromkeys(keys(700), bytes(10)))) == 700
    assert 0.9 * limit < bytes_on_device(tmp_path) <= limit


def test_the_number_of_files_is_limited_too(new_store, monkeypatch):
    monkeypatch.setattr(folder_module, "MAX_FILES", 20)
    store = new_store()
    fill(store, keys(25))
    assert served(store, keys(25)) == keys(5, 25)


def test_a_new_page_takes_over_the_file_of_the_one_that_it_evicts(new_store, tmp_path):
    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(10))
    with files(tmp_path)[0].open("rb") as oldest:
        fill(store, [key(10)])
        assert oldest.read(PAGE_BYTES[0]) == content(key(10))
    assert served(store, keys(11)) == keys(1, 11)


def test_a_page_that_is_evicted_during_its_read_is_a_plain_miss(new_store, monkeypatch, caplog):
    def evict_and_read(*arguments, read=os.preadv):
        fill(writer, [key(10)])
        return read(*arguments)

    writer = new_store(ROOM_FOR_TEN)
    reader = new_store()
    fill(writer, keys(10))
    monkeypatch.setattr(os, "preadv", evict_and_read)
    assert not served(reader, [key(0)])
    assert not reader.failures
    assert not caplog.messages


@pytest.mark.parametrize("oddity", ["backed up", "readable", "grown", "no hard links"])
def test_an_odd_file_is_evicted_and_not_taken_over(new_store, tmp_path, monkeypatch, oddity):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(10))
    path = files(tmp_path)[0]
    if oddity == "backed up":
        (tmp_path / "backup").hardlink_to(path)
    elif oddity == "readable":
        path.chmod(0o644)
    elif oddity == "grown":
        os.truncate(path, 2 * SMALL_FILE_BYTES)
        os.utime(path, (0, 0))
    else:
        monkeypatch.setattr(os, "link", refuse)
    with path.open("rb") as oldest:
        fill(store, [key(10)])
        assert oldest.read(PAGE_BYTES[0]) == content(key(0))
    assert served(store, keys(11)) == keys(1, 11)
    assert len(files(tmp_path)) == 10


def test_a_file_that_another_writer_takes_over_does_not_count_as_freed(
    new_store, tmp_path, monkeypatch
):
    def let_the_other_take_it_first(path, unlink=os.unlink):
        monkeypatch.setattr(os, "unlink", unlink)
        os.link(path, path.replace("-0-0", "-0-f"))
        unlink(path)

    fill(new_store(), keys(11))
    monkeypatch.setattr(os, "unlink", let_the_other_take_it_first)
    new_store(ROOM_FOR_TEN).changes()
    assert len(files(tmp_path)) == 10


def test_a_page_larger_than_the_limit_evicts_nothing(new_store, caplog):
    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(5))
    assert not any(write(store, page) for page in keys(3, group=1))
    assert served(store, keys(5)) == keys(5)
    (line,) = caplog.messages
    assert "--kv-disk-cache-size is too small" in line


def test_threads_and_stores_that_race_get_right_pages_and_true_changes(new_store, tmp_path, caplog):
    limit = 1 << 20
    stores = [new_store(limit), new_store(limit)]
    pages = keys(40) + keys(6, group=1)

    def work(seed):
        generator = random.Random(seed)
        store = stores[seed % 2]
        for _ in range(80):
            write(store, *generator.sample(pages, 2))
            served(store, generator.sample(pages, 2))
            store.touch(generator.sample(pages, 2))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    for store in stores:
        assert sorted(store.changes().added) == served(store, pages) != []
    assert bytes_on_device(tmp_path) <= limit
    assert not caplog.messages


def flip(offset):
    def damage(paths):
        for path in paths:
            data = bytearray(path.read_bytes())
            data[offset] ^= 1
            path.write_bytes(data)

    return damage


def resize(size):
    def damage(paths):
        for path in paths:
            os.truncate(path, size)

    return damage


def swap(paths):
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(data)


def make_pipes(paths):
    for path in paths:
        path.unlink()
        os.mkfifo(path)


def give_away(paths):
    for path in paths:
        os.chown(path, OTHER_USER, OTHER_USER)


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(flip(0), id="first bit"),
        pytest.param(flip(15_999), id="later bit"),
        pytest.param(flip(-1), id="last bit"),
        pytest.param(resize(0), id="emptied"),
        pytest.param(resize(8192), id="cut off"),
        pytest.param(resize(1 << 20), id="grown"),
        swap,
        make_pipes,
        pytest.param(give_away, marks=needs_root),
    ],
)
def test_damage_costs_one_log_line_and_is_mended(new_store, tmp_path, caplog, damage, group):
    pages = keys(4, group=group)
    store = new_store()
    fill(store, pages)
    store.changes()
    damage(files(tmp_path))
    assert not served(store, pages[:3])
    assert set(store.changes().removed) == set(pages[:3])
    assert store.failures == 3
    fill(store, pages)  # Nobody has read the last one, which is damaged too.
    assert served(store, pages) == pages
    (line,) = caplog.messages
    assert "cannot be read" in line


def test_a_lack_of_descriptors_removes_no_page(new_store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    store = new_store()
    fill(store, [key(1)])
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert not served(store, [key(1)])
    assert served(store, [key(1)])


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path}-moved")])
def test_a_folder_that_is_taken_away_is_made_again(new_store, tmp_path, caplog, remove):
    store = new_store(folder=tmp_path / "cache")
    fill(store, keys(3))
    store.changes()
    remove(tmp_path / "cache")
    assert not served(store, keys(3))
    assert sorted(store.changes().removed) == keys(3)
    fill(store, keys(2))
    assert store.changes() == (keys(2), [])
    (line,) = caplog.messages
    assert "deleted or replaced" in line
    assert store.failures == 1


def test_a_folder_that_cannot_be_made_is_used_once_it_can(new_store, tmp_path, caplog):
    (tmp_path / "file").touch()
    store = new_store(folder=tmp_path / "file" / "cache")
    assert store.changes() == ([], [])
    assert not any(write(store, page) for page in keys(3))
    assert not served(store, keys(3))
    assert store.failures == 3
    (tmp_path / "file").unlink()
    fill(store, keys(3))
    assert len(caplog.messages) == 1


def test_a_folder_that_cannot_be_watched_is_only_read(new_store, monkeypatch, caplog):
    def refuse(_):
        raise OSError(errno.EMFILE, "no inotify instance is left")

    fill(new_store(), keys(2))
    store = new_store()
    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "Watch", refuse)
        assert served(store, sorted(store.changes().added)) == keys(2)
        assert not write(store, key(2))
    fill(store, [key(2)])
    assert len(caplog.messages) == 1


def test_a_later_versions_pages_are_counted_and_evicted_but_not_read(new_store, tmp_path, caplog):
    fill(new_store(), keys(10))
    for path in files(tmp_path):
        path.rename(path.with_name(path.name.replace("v1-", "v2-more-")))
    store = new_store(ROOM_FOR_TEN)
    assert store.changes() == ([], [])
    fill(store, keys(4))
    assert [path.name[:2] for path in files(tmp_path)] == ["v1"] * 4 + ["v2"] * 6
    (line,) = caplog.messages
    assert "their format is 2" in line


def test_dropping_takes_one_identitys_pages_from_every_store(new_store):
    store = new_store()
    sharer = new_store()
    other_model = new_store(model="another")
    fill(store, keys(2))
    fill(sharer, keys(2, 4))
    fill(other_model, keys(4))
    store.drop_all()
    assert not served(sharer, keys(4))
    assert sorted(sharer.changes().removed) == keys(4)
    assert served(other_model, keys(4)) == keys(4)
    fill(store, keys(1))
    assert served(store, keys(4)) == keys(1)


def test_dropping_voids_a_write_in_progress(new_store, tmp_path, monkeypatch):
    store = new_store()
    monkeypatch.setattr(PageFiles, "write", lambda *_: store.drop_all())
    assert not write(store, key(1))
    assert not files(tmp_path)


def test_only_the_owner_can_read_what_is_made(new_store, tmp_path):
    umask = os.umask(0)
    try:
        fill(new_store(folder=tmp_path / "a" / "b"), keys(1))
    finally:
        os.umask(umask)
    assert [mode(path) for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o700, 0o700, 0o600]


def test_a_loose_subfolder_is_tightened_and_the_users_own_is_left(new_store, tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    (tmp_path / SUBFOLDER).chmod(0o777)
    tmp_path.chmod(0o755)
    fill(new_store(), keys(1))
    assert (mode(tmp_path), mode(tmp_path / SUBFOLDER)) == (0o755, 0o700)


def link_elsewhere(path):
    path.rename(path.with_name("elsewhere"))
    path.symlink_to("elsewhere")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (link_elsewhere, "symbolic link"),
        pytest.param(lambda path: give_away([path]), "another user", marks=needs_root),
    ],
)
def test_a_subfolder_that_is_not_ours_is_left_alone(new_store, tmp_path, caplog, change, cause):
    (tmp_path / SUBFOLDER).mkdir()
    change(tmp_path / SUBFOLDER)
    store = new_store()
    assert not any(write(store, page) for page in keys(2))
    assert not files(tmp_path)
    (line,) = caplog.messages
    assert cause in line


def test_the_users_own_folder_may_be_a_link(new_store, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    fill(new_store(folder=tmp_path / "link"), keys(1))
    assert len(files(tmp_path / "real")) == 1


def test_no_file_that_is_not_ours_is_ever_removed(new_store, tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    names = ["notes.page", "v1-0-0-0-4096.page", f"{SUBFOLDER}/notes.part", f"{SUBFOLDER}/v1.txt"]
    for name in names:
        (tmp_path / name).write_text("mine")
    store = new_store(ROOM_FOR_TEN)
    fill(store, keys(20))
    store.drop_all()
    assert all((tmp_path / name).read_text() == "mine" for name in names)
