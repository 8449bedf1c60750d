"""Streaming feature extraction over fixed-length windows, shared by training and inference."""

from collections.abc import Callable

import numpy as np
import torch

from semibreve.data.audio import AudioInfo, ChannelMode, decode_clip
from semibreve.data.corpus import Clip
from semibreve.features.config import Frontend
from semibreve.features.log_mel import LogMel
from semibreve.features.pretrained import Embedder, FilterBankExtractor, WaveformExtractor

# A long clip's last window is kept if at least this fraction of it is audio, not padding.
MIN_TAIL_FRACTION = 0.25
# A shorter remainder, as rounding or resampling leaves, gets no overlapping window of its own.
MIN_TAIL_SECONDS = 0.002
# A batch of spectra with this many elements fits in one CPU core's cache.
MAX_BATCH_ELEMENTS = 1 << 18

type Extractor = LogMel | Embedder | FilterBankExtractor | WaveformExtractor


def make_extractor(frontend: Frontend) -> Extractor:
    if frontend.encoder_input:
        return WaveformExtractor(frontend) if frontend.is_waveform else FilterBankExtractor(frontend)
    return Embedder(frontend) if frontend.encoder else LogMel(frontend)


class Windower:
    """Splits clips into windows, and calls `on_features` with float16 batches of shape `(batch, time, n_mels)`.

    With `Frontend.window_hop` the windows overlap, and cover the whole clip: the last one is padded by reflection.
    """

    def __init__(
        self, extractor: Extractor, on_features: Callable[[torch.Tensor], object], *, averages_power: bool
    ) -> None:
        """Without `averages_power`, the channels' waveforms are averaged before the features are computed."""
        frontend = extractor.frontend
        self.extractor = extractor
        self.on_features = on_features
        self.channel_mode: ChannelMode = "separate" if averages_power else "mean"
        batch_size = max(1, MAX_BATCH_ELEMENTS // (frontend.frames * frontend.pooling * frontend.fft))
        self.batch = np.zeros((batch_size, 1, frontend.samples), np.float32)
        self.row_index = 0
        self.filled_samples = 0
        self.overlap_samples = frontend.samples - (frontend.window_hop or frontend.samples)
        self.crop = False
        #: The window count of each clip, including one whose decoding then failed.
        self.window_counts: list[int] = []

    def add_clip(
        self,
        clip: Clip,
        *,
        crop: bool,
        measure_bandwidth: bool = False,
        with_fingerprint: bool = False,
        with_digest: bool = True,
    ) -> AudioInfo:
        """Decode `clip` into windows, and return its metadata. With `crop`, only the first window is kept."""
        frontend = self.extractor.frontend
        self.window_counts.append(0)
        self.filled_samples = 0
        self.crop = crop
        audio_info = decode_clip(
            clip,
            frontend.sample_rate,
            self._append_block,
            channel=frontend.channel,
            channel_mode=self.channel_mode,
            measure_bandwidth=measure_bandwidth,
            with_fingerprint=with_fingerprint,
            with_digest=with_digest,
        )
        self._pad_last_window()
        return audio_info

    def _pad_last_window(self) -> None:
        window = self.batch[self.row_index]
        filled_samples = self.filled_samples
        if self.overlap_samples and self.window_counts[-1]:
            tail_seconds = (filled_samples - self.overlap_samples) / self.extractor.frontend.sample_rate
            if tail_seconds > MIN_TAIL_SECONDS and not self.crop:
                window[:] = np.pad(
                    window[:, :filled_samples], [(0, 0), (0, window.shape[1] - filled_samples)], "reflect"
                )
                self._finish_window()
        elif not self.window_counts[-1] or filled_samples >= MIN_TAIL_FRACTION * window.shape[1]:
            window[:, filled_samples:] = 0
            self._finish_window()

    def _append_block(self, block: np.ndarray) -> None:
        block = block[:, np.newaxis] if block.ndim == 1 else block
        batch_size, channel_count, window_samples = self.batch.shape
        if block.shape[1] != channel_count:
            self.flush()
            self.batch = np.zeros((batch_size, block.shape[1], window_samples), np.float32)
        while len(block) and not (self.crop and self.window_counts[-1]):
            chunk = block[: window_samples - self.filled_samples]
            self.batch[self.row_index, :, self.filled_samples : self.filled_samples + len(chunk)] = chunk.T
            self.filled_samples += len(chunk)
            block = block[len(chunk) :]
            if self.filled_samples == window_samples:
                self._finish_window()

    def _finish_window(self) -> None:
        overlap = self.batch[self.row_index, :, self.batch.shape[2] - self.overlap_samples :]
        self.window_counts[-1] += 1
        self.row_index += 1
        if self.row_index == len(self.batch):
            self.flush()
        self.batch[self.row_index, :, : self.overlap_samples] = overlap
        self.filled_samples = self.overlap_samples

    def flush(self) -> None:
        """Compute the features of the buffered windows, and pass them to `on_features`."""
        if self.row_index:
            self.on_features(self.extractor(torch.from_numpy(self.batch[: self.row_index])).half())
        self.row_index = 0
