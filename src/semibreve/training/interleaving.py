"""Interleaving several runs in one process, each on its own CUDA stream, so that their small kernels overlap.

Each run has a thread, but only one thread executes at a time, and it hands over only in `switch`. That swaps torch's
random states, so a run computes exactly what it would alone. Its queued kernels go on while the next run's are
launched.
"""

import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import torch

# A handover costs about 0.1 ms.
TIME_SLICE_SECONDS = 0.002


class Interleaver:
    """A cooperative round-robin scheduler."""

    def __init__(self) -> None:
        #: One semaphore for each live thread, the executing one's first. A thread waits on its own.
        self.semaphores: deque[threading.Semaphore] = deque()
        self.slice_end_time = 0.0
        #: The GPU's default generator, or None on the CPU.
        self.cuda_generator: torch.Generator | None = None

    def run(self, function: Callable[[], None], thread_count: int, gpu_index: int | None) -> None:
        """Call `function` in each of `thread_count` threads, and wait for all. An exception ends the process."""
        if gpu_index is not None:
            torch.cuda.init()
            self.cuda_generator = torch.cuda.default_generators[gpu_index]
        self.semaphores.extend(threading.Semaphore(0) for _ in range(thread_count))
        threads = [
            threading.Thread(target=self._run_thread, args=(semaphore, function, gpu_index), daemon=True)
            for semaphore in self.semaphores
        ]
        for thread in threads:
            thread.start()
        self.semaphores[0].release()
        for thread in threads:
            thread.join()

    def _run_thread(self, semaphore: threading.Semaphore, function: Callable[[], None], gpu_index: int | None) -> None:
        semaphore.acquire()
        try:
            with ExitStack() as stack:
                if self.cuda_generator is not None:
                    stack.enter_context(torch.cuda.device(gpu_index))
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                    # A CUDA graph advances the generator state that was current when it was captured.
                    self.cuda_generator.graphsafe_set_state(self.cuda_generator.clone_state())
                function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        self.semaphores.popleft()
        if self.semaphores:
            self.semaphores[0].release()

    def should_switch(self) -> bool:
        return len(self.semaphores) > 1 and time.monotonic() >= self.slice_end_time

    def switch(self) -> None:
        """Let each other thread execute for a time slice, then continue with this thread's random states."""
        cpu_rng_state = torch.get_rng_state()
        cuda_rng_state = None if self.cuda_generator is None else self.cuda_generator.graphsafe_get_state()
        semaphore = self.semaphores[0]
        self.semaphores.rotate(-1)
        self.semaphores[0].release()
        semaphore.acquire()
        torch.set_rng_state(cpu_rng_state)
        if self.cuda_generator is not None and cuda_rng_state is not None:
            self.cuda_generator.graphsafe_set_state(cuda_rng_state)
        self.slice_end_time = time.monotonic() + TIME_SLICE_SECONDS
