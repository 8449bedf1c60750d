"""An ordered parallel map, in threads or in forked processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from semibreve.core.errors import SemibreveError

# Set in a worker process only. It is inherited by fork, so it need not be picklable.
_worker_function: Callable[[int], Any]


def _exit_with_parent() -> None:
    """An orphaned worker would keep its parent's file locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialize_worker(function: Callable[[int], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _call_worker_function(index: int) -> Any:
    return _worker_function(index)


@contextmanager
def map_in_parallel[Result](
    function: Callable[[int], Result], task_count: int, worker_count: int, *, prefer_processes: bool
) -> Iterator[Iterator[Result]]:
    """Yield an iterator over `function(index)` for each index below `task_count`. Leaving cancels what has not started.

    With `prefer_processes`, on Linux, the workers are forked: `function` must then return picklable results, and its
    changes to memory are lost.
    """
    executor: Executor
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if prefer_processes and can_fork and worker_count > 1:
        executor = ProcessPoolExecutor(
            worker_count, multiprocessing.get_context("fork"), _initialize_worker, (function,)
        )
        function = _call_worker_function
    else:
        executor = ThreadPoolExecutor(worker_count)
    try:
        yield executor.map(function, range(task_count))
    except BrokenExecutor:
        raise SemibreveError("A worker process was killed, by a signal or for lack of memory.") from None
    finally:
        executor.shutdown(cancel_futures=True)
