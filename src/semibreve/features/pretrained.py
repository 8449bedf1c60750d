"""Features for a pretrained encoder: its embeddings if it is frozen, and its inputs if it is fine-tuned."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from semibreve.features.backbone import Backbone, import_transformers
from semibreve.features.config import Frontend
from semibreve.features.encoders import AST_MODEL_TYPE, ENCODER_WINDOW, FILTER_BANK_HOP

DB_PER_NEPER = 10 / math.log(10)
# Whisper's input is `(log10(power) + 4) / 4`.
WHISPER_DB_PER_UNIT = 40
# A stored waveform has about the standard deviation of log-mel features in decibels, so that a method's perturbation
# of 1 is as small a fraction of either. An unnormalised waveform is assumed to have an RMS of 0.1.
WAVEFORM_SCALES = {"normalised_waveform": 20.0, "waveform": 200.0}
# As in `Wav2Vec2FeatureExtractor`.
VARIANCE_EPSILON = 1e-7


def _apply_low_pass(windows: Tensor, frontend: Frontend) -> Tensor:
    """Remove the frequencies above `frontend.max_frequency` from `windows`, shape `(batch, samples)`."""
    if not frontend.max_frequency:
        return windows
    spectra = torch.fft.rfft(windows)
    spectra[:, torch.fft.rfftfreq(windows.shape[1], 1 / frontend.sample_rate) > frontend.max_frequency] = 0
    filtered: Tensor = torch.fft.irfft(spectra, windows.shape[1])
    return filtered


def run_processor(processor: Any, windows: Tensor, sample_rate: int) -> Tensor:
    batch = processor(list(windows.numpy()), sampling_rate=sample_rate, padding="longest")
    return torch.stack([torch.as_tensor(row) for row in batch[processor.model_input_names[0]]])


def _normalise_waveforms(waveforms: Tensor) -> Tensor:
    return functional.layer_norm(waveforms, waveforms.shape[-1:], eps=VARIANCE_EPSILON)


class Embedder:
    """The embeddings of a frozen encoder."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.backbone = Backbone(str(frontend.encoder), frontend.revision)
        self.processor = self.backbone.processor
        self.sample_count = frontend.samples // frontend.hop * frontend.hop
        if self.backbone.model_type == AST_MODEL_TYPE:
            self.processor.max_length = 1 + (self.sample_count - ENCODER_WINDOW) // FILTER_BANK_HOP

    def __call__(self, windows: Tensor) -> Tensor:
        """Map shape `(batch, [channels,] samples)` to `(batch, time, width)`, weighting each channel by its power."""
        windows = windows.reshape(len(windows), -1, windows.shape[-1])
        power = windows.double().square().mean(2) + 1e-30
        weights = (power / power.sum(1, keepdim=True)).float()
        embeddings = torch.stack([self._embed_channel(channel) for channel in windows.unbind(1)], 1)
        return (embeddings * weights[..., None, None]).sum(1)

    @torch.no_grad()
    def _embed_channel(self, windows: Tensor) -> Tensor:
        """Map shape `(batch, samples)` to `(batch, time, width)`."""
        frontend = self.frontend
        windows = _apply_low_pass(windows, frontend)[:, : self.sample_count]
        frames = self.backbone(run_processor(self.processor, windows, frontend.sample_rate))
        return functional.adaptive_avg_pool1d(frames.transpose(1, 2), frontend.frames).transpose(1, 2).contiguous()


class FilterBankExtractor:
    """A fine-tuned encoder's own filter bank, in decibels, so that views and methods treat it as any log-mel input."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        transformers = import_transformers()
        if frontend.encoder_input == "whisper_log_mel":
            self.processor = transformers.WhisperFeatureExtractor(feature_size=frontend.bands)
        else:
            self.processor = transformers.ASTFeatureExtractor(
                num_mel_bins=frontend.bands, max_length=frontend.frames, do_normalize=False
            )

    def _compute_decibels(self, windows: Tensor) -> Tensor:
        features = run_processor(self.processor, _apply_low_pass(windows, self.frontend), self.frontend.sample_rate)
        if self.frontend.encoder_input == "whisper_log_mel":
            return WHISPER_DB_PER_UNIT * (features.transpose(1, 2) - 1)
        return DB_PER_NEPER * features

    def __call__(self, windows: Tensor) -> Tensor:
        """Map shape `(batch, [channels,] samples)` to the channels' mean power in dB: `(batch, time, n_mels)`."""
        channels = windows.reshape(len(windows), -1, windows.shape[-1]).unbind(1)
        nepers = torch.stack([self._compute_decibels(channel) for channel in channels]) / DB_PER_NEPER
        return (DB_PER_NEPER * (nepers.logsumexp(0) - math.log(len(channels)))).contiguous()


class WaveformExtractor:
    """A fine-tuned encoder's waveform input, scaled by `WAVEFORM_SCALES`."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend

    def __call__(self, windows: Tensor) -> Tensor:
        """Map shape `(batch, [channels,] samples)` to the loudest channel, `(batch, samples, 1)`: a mix can cancel."""
        windows = windows.reshape(len(windows), -1, windows.shape[-1])
        waveforms = _apply_low_pass(windows[torch.arange(len(windows)), windows.var(2).argmax(1)], self.frontend)
        if self.frontend.encoder_input == "normalised_waveform":
            waveforms = _normalise_waveforms(waveforms)
        limit = torch.finfo(torch.float16).max
        return (WAVEFORM_SCALES[str(self.frontend.encoder_input)] * waveforms).clamp(-limit, limit).unsqueeze(2)


def convert_to_model_inputs(features: Tensor, input_kind: str, processor: Any) -> Tensor:
    """Map stored `features` of `input_kind`, or a view of them, to what `processor` gives its model."""
    if input_kind == "whisper_log_mel":
        return features.transpose(1, 2) / WHISPER_DB_PER_UNIT + 1
    if input_kind == "kaldi_filter_bank":
        nepers = features / DB_PER_NEPER
        return processor.normalize(nepers) if processor.do_normalize else nepers
    waveforms = features.flatten(1) / WAVEFORM_SCALES[input_kind]
    return _normalise_waveforms(waveforms) if input_kind == "normalised_waveform" else waveforms
