"""Forked workers give the results of threads, and never outlive their parent."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch

from helpers import load_store, make_tone, write_audio
from semibreve import SemibreveError
from semibreve.core.parallel import map_in_parallel
from semibreve.data import audio

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

LOCKING_PARENT = """
import os, time
from pathlib import Path
from semibreve.core.fs import lock_directory
from semibreve.core.parallel import map_in_parallel

def sleep_forever(index):
    os.write(1, b"started\\n")
    time.sleep(600)

with lock_directory(Path("locked")), map_in_parallel(sleep_forever, 2, 2, prefer_processes=True) as results:
    list(results)
"""


def test_forked_workers_write_the_same_store_as_threads(tones, monkeypatch):
    write_audio("tones/unlabelled/long.wav", make_tone(500, 0, seconds=2))
    Path("tones/unlabelled/empty.wav").touch()
    fork_calls = []
    os.register_at_fork(before=lambda: fork_calls.append(True))
    outcomes = []
    for min_clip_count in (1_000, 1):
        shutil.rmtree("cache", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(audio, "MIN_CLIPS_FOR_PROCESSES", min_clip_count)
            patch.setattr(torch, "get_num_threads", lambda: 2)
            store = load_store("tones")
        torch.set_num_threads(1)
        outcomes.append((len(fork_calls), (store.directory / "checksums.json").read_text()))
    assert outcomes == [(0, outcomes[0][1]), (2, outcomes[0][1])]


def test_a_killed_worker_is_an_error():
    with (
        pytest.raises(SemibreveError, match="worker process was killed"),
        map_in_parallel(lambda _: os.kill(os.getpid(), signal.SIGKILL), 2, 2, prefer_processes=True) as results,
    ):
        list(results)


def test_workers_exit_and_release_locks_when_their_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", LOCKING_PARENT], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
        parent.kill()
        # The pipe closes only when every worker has exited.
        assert parent.communicate(timeout=30)[0] == b""
    with filelock.FileLock("locked/.lock", timeout=30) as lock:
        assert lock.is_locked
