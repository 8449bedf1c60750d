"""From clips to window probabilities, in memory that is independent of the audio's duration."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from semibreve.core.errors import SemibreveError
from semibreve.data.audio import AudioInfo, try_read_clips
from semibreve.data.corpus import Clip
from semibreve.features.config import Frontend
from semibreve.features.windowing import Extractor, Windower
from semibreve.tracks.tagging.model_file import StoredModel

# One thread decodes, and cannot keep more than this many busy.
MAX_WORKERS = 8
# Per channel. It bounds the memory of the batches that wait for a worker.
MAX_BATCH_SAMPLES = 1 << 22
# Resampling leaves a constant signal with less variation than this.
MAX_RELATIVE_RIPPLE = 1e-4


def _is_constant(window: np.ndarray) -> bool:
    """Whether each channel of `window`, shape `(channels, samples)`, is 0 or a DC offset, as from a dead microphone."""
    # The first test rejects nearly every other window, without a pass over it.
    if abs(window[0, 1] - window[0, 0]) > MAX_RELATIVE_RIPPLE * abs(window[0, 0]):
        return False
    return bool((np.ptp(window, axis=1) <= MAX_RELATIVE_RIPPLE * np.abs(window[:, 0])).all())


class _ClassifyingWindower(Windower):
    """Computes each batch's features and probabilities in `executor`, while the caller decodes the next."""

    def __init__(
        self,
        model: StoredModel,
        extractor: Extractor,
        band_count: int,
        executor: ThreadPoolExecutor,
        max_pending: int,
        on_progress: Callable[[float], object],
    ) -> None:
        super().__init__(extractor, lambda _: None, averages_power=model.averages_power)
        self._extractor_batch_size = len(self.batch)
        batch_size = min(model.batch_size, max(1, MAX_BATCH_SAMPLES // model.frontend.samples))
        self.batch = np.zeros((batch_size, 1, model.frontend.samples), np.float32)
        self._model = model
        self._band_count = band_count
        self._executor = executor
        self._max_pending = max_pending
        self._on_progress = on_progress
        self._pending: deque[Future[np.ndarray]] = deque()
        # One growing buffer: thousands of small arrays between the large temporary ones would fragment the heap.
        self._probability_bytes = bytearray()

    def _classify_batch(self, windows: np.ndarray) -> np.ndarray:
        """Map shape `(batch, channels, samples)` to `(batch, num_classes)`."""
        model = self._model
        chunks = torch.from_numpy(windows).split(self._extractor_batch_size)
        features = torch.cat([self.extractor(chunk).half() for chunk in chunks])
        probabilities = model.compute_probabilities(model.extrapolate_bands(features, self._band_count)).float().numpy()
        if model.is_multi_label:
            # Extrapolated bands and an encoder's embeddings do not show silence.
            probabilities[list(map(_is_constant, windows))] = 0
        return probabilities

    def _collect_results(self, max_pending: int) -> None:
        while len(self._pending) > max_pending:
            # A failed batch stays queued, so its error ends the whole call, and is not reported as one file's.
            probabilities = self._pending[0].result()
            self._pending.popleft()
            self._probability_bytes += probabilities.tobytes()
            self._on_progress(len(probabilities) * self._model.frontend.window_hop_seconds)

    def flush(self) -> None:
        if self.row_index:
            self._pending.append(self._executor.submit(self._classify_batch, self.batch[: self.row_index].copy()))
        self.row_index = 0
        self._collect_results(self._max_pending)

    def collect_probabilities(self) -> list[np.ndarray]:
        """Wait for every window, and return shape `(windows, num_classes)` for each clip."""
        self.flush()
        self._collect_results(0)
        probabilities = np.frombuffer(self._probability_bytes, np.float32).reshape(-1, len(self._model.classes))
        return np.split(probabilities, np.cumsum(self.window_counts)[:-1])


@contextmanager
def _start_workers(frontend: Frontend) -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """Yield an executor and its worker count.

    A small network scales better over batches than within an operation. An encoder keeps torch's own threads.
    """
    thread_count = torch.get_num_threads()
    worker_count = 1 if frontend.encoder else min(thread_count, MAX_WORKERS)
    if not frontend.encoder:
        torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(worker_count) as executor:
            yield executor, worker_count
    finally:
        torch.set_num_threads(thread_count)


def classify_windows(
    model: StoredModel,
    extractor: Extractor,
    clips: Sequence[Clip],
    crop_flags: Sequence[bool],
    band_count: int,
    on_progress: Callable[[float], object],
) -> list[tuple[AudioInfo | SemibreveError, np.ndarray]]:
    """Return each clip's audio info or decoding error, and its probabilities of shape `(windows, num_classes)`.

    Short clips share batches, and a long one is streamed. A multi-label model gives 0 for digital silence.

    Args:
        model: The classifier.
        extractor: Computes `model`'s features.
        clips: The audio to decode.
        crop_flags: Whether only each clip's first window is kept.
        band_count: The number of mel bands within the clips' bandwidth. The others are extrapolated.
        on_progress: Receives each batch's duration in seconds.
    """
    remaining_flags = iter(crop_flags)
    with _start_workers(model.frontend) as (executor, worker_count):
        windower = _ClassifyingWindower(model, extractor, band_count, executor, worker_count + 2, on_progress)
        audio_infos = try_read_clips(
            clips, lambda clip: windower.add_clip(clip, crop=next(remaining_flags), with_digest=False)
        )
        return list(zip(audio_infos, windower.collect_probabilities(), strict=True))
