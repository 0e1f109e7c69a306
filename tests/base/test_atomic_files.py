"""Saves that are killed, that meet each other, or that go to a file system which lacks a call."""

import errno
import os
import platform
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

from vkcompute import nn, optim


def stepped(size=4):
    optimizer = optim.Adam([np.ones(size)], device="cpu")
    optimizer.step(gradients=[np.ones(size)])
    return optimizer


def steps_in(path):
    optimizer = optim.Adam([np.ones(4)], device="cpu")
    optimizer.load(path)
    return optimizer.steps_taken


def kill_a_save(saver, path):
    run_python(
        f"""
        import os, signal, numpy as np
        from vkcompute import nn, optim
        os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
        {saver}.save({str(path)!r})
        """,
        check=False,
    )


def test_a_save_clears_the_drafts_of_killed_ones(tmp_path):
    (tmp_path / ".own.tmp").touch()
    kill_a_save("optim.SGD([np.ones(1)], device='cpu')", tmp_path / "optimizer")
    kill_a_save("nn.Linear(2, 2)", tmp_path / "model")
    assert len(list(tmp_path.glob(".vkcompute-*"))) == 1
    stepped().save(tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == [".own.tmp", "state"]


@pytest.mark.parametrize("machine", [platform.node(), "another"])
def test_a_save_leaves_the_draft_of_one_that_still_runs(tmp_path, monkeypatch, machine):
    def meanwhile(descriptor):
        monkeypatch.undo()
        monkeypatch.setattr(platform, "node", lambda: machine)
        nn.Linear(2, 2).save(tmp_path / "model")

    monkeypatch.setattr(os, "fsync", meanwhile)
    stepped().save(tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == ["model", "state"]
    assert steps_in(tmp_path / "state") == 1


def test_a_draft_with_no_lock_to_ask_goes_once_it_is_old(tmp_path):
    old, new = (tmp_path / f".vkcompute-{digit * 16}.tmp" for digit in "01")
    old.touch(), new.touch()
    os.utime(old, (1e9, 1e9))
    stepped().save(tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == [new.name, "state"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the kernel's count of written bytes")
def test_a_checkpoint_is_written_once(tmp_path):
    def written():
        return int(Path("/proc/thread-self/io").read_text().split("wchar:")[1].split()[0])

    optimizer = stepped(2**19)
    before = written()
    optimizer.save(tmp_path / "state")
    assert 8 * 2**20 < written() - before < 9 * 2**20


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES])
def test_a_share_that_cannot_sync_a_folder_lock_or_set_modes_takes_a_save(
    tmp_path, monkeypatch, code
):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    def sync_files(descriptor, real=os.fsync):
        (refuse if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real)(descriptor)

    monkeypatch.setattr(os, "fsync", sync_files)
    monkeypatch.setattr(Path, "chmod", refuse)
    if sys.platform != "win32":
        monkeypatch.setattr("fcntl.flock", refuse)
    stepped().save(tmp_path / "state")
    assert os.listdir(tmp_path) == ["state"]
    assert steps_in(tmp_path / "state") == 1


def test_saving_works_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError("FileSystem does not appear to support flock")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    nn.Linear(2, 3).save(tmp_path / "layer")
    assert [path.name for path in tmp_path.iterdir()] == ["layer"]
