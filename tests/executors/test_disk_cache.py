import multiprocessing
import os
import random

import pytest
import torch

from structio.executors.disk_cache import DiskCache, cache_key
from structio.executors.protocol import Context
from structio.options import Options

posix = pytest.mark.skipif(os.name != "posix", reason="tests POSIX permissions")


def cache_in(folder, max_bytes=1 << 20):
    return DiskCache.of(Context(Options(cache_dir=folder, cache_max_bytes=max_bytes)))


def entries(cache):
    return sorted(cache.folder.iterdir())


def test_an_entry_is_built_once(tmp_path):
    builds = []
    for _ in range(2):
        cache = cache_in(tmp_path / "new" / "folder")
        assert cache.fetch(("a", 1), lambda: builds.append(1) or b"data") == b"data"
    assert len(builds) == 1
    assert cache.get(("a", 2)) is None


def test_without_a_folder_nothing_is_kept():
    cache = cache_in(None)
    cache.put("key", b"data")
    assert cache.get("key") is None


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert cache_in("~/my cache/").folder.parent == tmp_path / "my cache"


def test_keys_tell_apart_what_differs():
    x = torch.arange(4.0)
    parts = [1, 1.0, True, "1", b"1", None, ("a", "b"), ("ab",), (("a",), "b"), {"a": 1}, {"a": 2}]
    parts += [x, x + 1, x.view(2, 2), x.view(2, 2).t(), x.int(), x.bfloat16(), x[:0], x[0], -x[0]]
    assert len(set(map(cache_key, parts))) == len(parts)
    assert cache_key({"a": 1, "b": x}) == cache_key({"b": x.clone(), "a": 1})
    with pytest.raises(TypeError, match="plain values"):
        cache_key(object())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: bytes([data[0] ^ 1]) + data[1:],
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    cache = cache_in(tmp_path)
    cache.put("key", b"old data")
    (path,) = entries(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("key", lambda: b"new") == b"new"
    assert cache.get("key") == b"new"


def test_an_entry_under_the_name_of_another_is_a_miss(tmp_path):
    cache = cache_in(tmp_path)
    cache.put("a", b"first")
    cache.put("b", b"second")
    one, other = entries(cache)
    one.replace(other)
    assert cache.get("a") is cache.get("b") is None


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path):
    cache = cache_in(tmp_path, max_bytes=3500)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(cache.folder / f"{cache_key(key)}.entry", (age, age))
    for name in ("notes.txt", "dead.partial"):
        (cache.folder / name).write_bytes(bytes(5000))
        os.utime(cache.folder / name, (0, 0))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
    assert (cache.folder / "notes.txt").exists()
    assert not (cache.folder / "dead.partial").exists()


def test_what_cannot_be_stored_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="exceeds cache_max_bytes"):
        assert cache_in(tmp_path, 100).fetch("key", lambda: bytes(200)) == bytes(200)
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot cache in .*file"):
        assert cache_in(tmp_path / "file").fetch("key", lambda: b"data") == b"data"


@posix
def test_a_shared_folder_gets_a_private_one_inside(tmp_path):
    tmp_path.chmod(0o777)
    cache = cache_in(tmp_path)
    cache.put("key", b"data")
    assert [path.stat().st_mode & 0o077 for path in (cache.folder, *entries(cache))] == [0, 0]


@posix
def test_what_others_could_have_written_is_not_read(tmp_path, monkeypatch):
    cache = cache_in(tmp_path)
    cache.put("key", b"data")
    (path,) = entries(cache)
    for target, mode in ((path, 0o600), (cache.folder, 0o700)):
        for others in (0o020, 0o002):
            target.chmod(mode | others)
            assert cache.get("key") is None
        target.chmod(mode)
    assert cache.get("key") == b"data"
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert cache.get("key") is None
    with pytest.warns(UserWarning, match="another user's"):
        cache.put("key", b"data")


@posix
def test_links_and_pipes_are_not_followed(tmp_path):
    cache = cache_in(tmp_path)
    cache.put("key", b"data")
    (path,) = entries(cache)
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert cache.get("key") is None
    path.unlink()
    os.mkfifo(path, 0o600)
    assert cache.get("key") is None


def churn(folder, seed):
    cache, chance, hits = cache_in(folder, max_bytes=200_000), random.Random(seed), 0
    for _ in range(300):
        key = chance.randrange(8)
        data = cache.get(key)
        assert data in (None, bytes([key]) * 40_000)
        hits += data is not None
        cache.put(key, bytes([key]) * 40_000)
    assert hits


@posix
@pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")
def test_four_processes_write_read_and_evict_at_once(tmp_path):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=churn, args=(tmp_path, seed)) for seed in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert sum(path.stat().st_size for path in entries(cache_in(tmp_path))) <= 200_000
