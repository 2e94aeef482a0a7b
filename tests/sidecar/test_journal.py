import asyncio
import errno
import os
import threading
from types import SimpleNamespace

import pytest

from reach_sidecar import journal as module
from reach_sidecar import sink
from reach_sidecar.journal import FileJournal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
async def journal(path):
    journal = FileJournal(path)
    yield journal
    await journal.close()


@pytest.fixture
def disk(journal, monkeypatch):
    """Set `write` to change how the journal's writes go."""
    monkeypatch.setattr(sink, "os", disk := SimpleNamespace(write=os.write))
    return disk


async def test_a_committed_line_is_in_the_file_behind_all_earlier_ones(journal, path):
    journal.write(b"first\n")
    assert await journal.commit(b"second\n")
    assert path.read_bytes() == b"first\nsecond\n"


async def test_many_commits_at_once_keep_their_order(journal, path):
    lines = [b"%d\n" % n for n in range(500)]
    assert all(await asyncio.gather(*map(journal.commit, lines)))
    assert path.read_bytes() == b"".join(lines)


async def test_a_line_goes_out_without_anyone_asking(journal, disk, monkeypatch):
    monkeypatch.setattr(module, "GATHER_SECONDS", 0)
    written = threading.Event()
    disk.write = lambda fd, data: written.set() or len(data)
    journal.write(b"line\n")
    assert await asyncio.to_thread(written.wait, 10)


async def test_closing_writes_what_is_left_and_a_restart_appends_to_a_private_file(path):
    for line in (b"one\n", b"two\n"):
        journal = FileJournal(path)
        journal.write(line)
        await journal.close()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"one\ntwo\n", 0o600)


async def test_a_full_disk_fails_the_commit_and_its_half_line_does_not_spoil_the_next(journal, disk, path):
    def fill_up(fd, data):
        if path.stat().st_size:
            raise OSError(errno.ENOSPC, "No space left on device")
        return os.write(fd, data[:2])

    disk.write = fill_up
    assert not await journal.commit(b"lost\n")
    disk.write = os.write
    assert await journal.commit(b"kept\n")
    assert (path.read_bytes(), journal.dropped) == (b"lo\nkept\n", 1)


async def test_a_blocked_sink_fails_commits_and_drops_lines_past_the_backlog(journal, disk, monkeypatch):
    unblocked = threading.Event()
    disk.write = lambda fd, data: unblocked.wait(10) and len(data)
    with monkeypatch.context() as patch:
        patch.setattr(module, "COMMIT_SECONDS", 0)
        patch.setattr(module, "BACKLOG_BYTES", 10)
        assert not await journal.commit(b"stuck\n")
        for _ in range(5):
            journal.write(b"12345\n")
        assert journal.dropped == 3
    unblocked.set()
