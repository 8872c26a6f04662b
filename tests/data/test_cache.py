"""A source is tokenized once, on all cores, and again only if something that decides its tokens has changed."""

import errno
import fcntl
import gzip
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from fp8cli import Fp8Error
from fp8cli.data import cache, loading
from fp8cli.data.tokenizing import pipeline, plain, workers
from tests.support import TEMPLATE, byte_tokenizer, chat, write_jsonl, write_records


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the sources that were tokenized, and not found in the cache."""
    names = []

    def counting(source, *arguments):
        names.append(source.name)
        return pipeline.tokenize_source(source, *arguments)

    monkeypatch.setattr(loading, "tokenize_source", counting)
    return names


@pytest.fixture
def records(tmp_path):
    return write_records(tmp_path / "a.jsonl", [{"messages": chat("Q", "A"), "note": "N"}, {"messages": chat("Q")}])


def entries(tmp_path):
    return sorted((tmp_path / "cache").iterdir())


def test_a_moved_file_is_not_tokenized_again_and_gets_the_same_warnings(read, records, tokenized, tmp_path, caplog):
    first, said = read(records, cache=tmp_path / "cache"), list(caplog.messages)
    caplog.clear()
    second = read(records.rename(tmp_path / "b.jsonl"), cache=tmp_path / "cache")
    assert len(tokenized) == 1 and len(said) == 2
    assert caplog.messages == [line.replace("a.jsonl", "b.jsonl") for line in said]
    assert (second.fingerprint, second.report.stop_tokens) == (first.fingerprint, {256})
    assert second[0].location == f"{tmp_path}/b.jsonl, line 1"


def test_whatever_decides_the_tokens_is_in_the_key(read, records, tokenized, tmp_path):
    other = byte_tokenizer(chat_template=TEMPLATE)
    other.add_tokens(["[user]"])
    dated = "{{ strftime_now('%d') }}" + TEMPLATE
    changes = [{}, {"seq_len": 99}, {"tokenizer": other}, {"stops": [7]}, {"layout": "chat"}]
    changes += [{"columns": ["system=note"]}, {"template": dated}, {"template": dated, "day": 2}]
    for count, settings in enumerate(changes, start=1):
        for _ in range(2):
            read(records, cache=tmp_path / "cache", **settings)
        assert len(tokenized) == count
    read(records, cache=tmp_path / "cache", day=2)
    assert len(tokenized) == len(changes)


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(texts, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_LARGE_FILE", 0)
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0.02)
    for text in ("one", "two"):
        os.utime(path := write_jsonl(tmp_path / "a.jsonl", [text]), (1e9, 1e9))
        time.sleep(0.05)
        assert texts(path, cache=tmp_path / "cache") == [f"{text}<eos>"]


@pytest.mark.parametrize("name", ["samples", "index", "entry.json"])
def test_a_damaged_entry_is_built_again(texts, records, tmp_path, name):
    expected, (entry,) = texts(records, cache=tmp_path / "cache"), entries(tmp_path)
    time.sleep(0.02)
    (entry / name).write_bytes(bytes((entry / name).stat().st_size))
    assert texts(records, cache=tmp_path / "cache") == expected


def test_a_failure_leaves_no_entry(read, records, tmp_path, monkeypatch):
    def changing(*arguments):
        records.write_text(records.read_text() * 2)
        return pipeline.tokenize_source(*arguments)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for tokenize, message in ((changing, "changed while it was read"), (full, "No space left.*FP8_CACHE")):
        monkeypatch.setattr(loading, "tokenize_source", tokenize)
        with pytest.raises(Fp8Error, match=message):
            read(records, cache=tmp_path / "cache")
        assert entries(tmp_path) == []


def test_only_entries_that_were_long_unused_are_removed(read, records, tmp_path):
    for seq_len in (50, 60):
        read(records, cache=tmp_path / "cache", seq_len=seq_len)
    (tmp_path / "cache" / "tokens-of-mine").mkdir()
    for path in (before := entries(tmp_path)):
        os.utime(path, (1e9, 1e9))
    for seq_len in (50, 70):
        read(records, cache=tmp_path / "cache", seq_len=seq_len)
    assert [path.exists() for path in before] in ([True, False, True], [False, True, True])


def test_a_file_system_without_locks_is_not_used(texts, records, tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert texts(records, cache=tmp_path / "cache") == texts(records) and "Tokens are not cached" in caplog.text


def test_without_a_writable_cache_the_data_is_still_read(texts, records, caplog):
    assert texts(records, cache=records / "cache") == texts(records) and "Tokens are not cached" in caplog.text


def test_commands_that_start_together_tokenize_once(read, records, tokenized, tmp_path):
    found = []
    threads = [threading.Thread(target=lambda: found.append(read(records, cache=tmp_path / "cache"))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(found), len(tokenized)) == (3, 1)


def test_a_pipe_is_read_once(texts, tmp_path):
    os.mkfifo(path := tmp_path / "a.jsonl")
    threading.Thread(target=write_jsonl, args=(path, ["one"]), daemon=True).start()
    assert texts(path, cache=tmp_path / "cache") == ["one<eos>"]


def test_workers_give_what_one_process_gives(read, tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    records = [{"messages": chat("Q" * (at % 70), "A"), f"key{at % 3}": at} for at in range(90)]
    write_records(folder / "a.jsonl", records)
    (folder / "b.txt.gz").write_bytes(gzip.compress(b"Some words. " * 30_000))
    shutil.copy(folder / "a.jsonl", folder / "c.jsonl")
    monkeypatch.setattr(workers, "count_workers", lambda: 1)
    alone = read(folder, seq_len=64)
    monkeypatch.setattr(workers, "count_workers", lambda: 3)
    monkeypatch.setattr(plain, "GROUP_ITEMS", 2)
    together = read(folder, seq_len=64)
    assert (together.fingerprint, together.report) == (alone.fingerprint, alone.report)

    write_records(folder / "a.jsonl", [*records, {"messages": [{}]}])
    with pytest.raises(Fp8Error, match="line 91, message 1"):
        read(folder)


SLEEPERS = """
import os, time
from fp8cli.data.tokenizing import workers
workers.count_workers, workers.TASKS_WITHOUT_WORKERS = lambda: 2, 0
list(workers.map_on_all_cores(lambda _: print(os.getpid(), flush=True) or time.sleep(60), range(9)))
"""


@pytest.mark.slow
def test_workers_end_with_a_parent_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", SLEEPERS], stdout=subprocess.PIPE) as parent:
        assert parent.pid != int(parent.stdout.readline())
        parent.send_signal(signal.SIGKILL)
        parent.communicate(timeout=30)  # This returns once no worker holds the pipe.


def test_a_worker_that_is_killed_is_an_error(monkeypatch):
    monkeypatch.setattr(workers, "count_workers", lambda: 2)
    with pytest.raises(Fp8Error, match="was killed"):
        list(workers.map_on_all_cores(lambda task: task == 6 and os.kill(os.getpid(), signal.SIGKILL), range(9)))
