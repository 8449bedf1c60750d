"""Building the network and the augmentation that a tagging run's settings select."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from semibreve.core.config import build_dataclass
from semibreve.core.plugins import load_plugin
from semibreve.features.config import Frontend
from semibreve.tracks.base import PluginKind, RunContext
from semibreve.tracks.tagging.augment import Augmenter
from semibreve.tracks.tagging.fine_tuning import FineTunedEncoder
from semibreve.tracks.tagging.networks import NetworkConfig, PluginEncoder
from semibreve.tracks.tagging.plugins import AUGMENTATION_PLUGINS, NETWORK_PLUGINS
from semibreve.tracks.tagging.settings import TaggingSettings
from semibreve.tracks.tagging.waveform_augment import WaveformAugmenter


def _load_entry_point(context: RunContext, kind: PluginKind) -> Callable[..., Any] | None:
    """Return the class or function of the run's plugin of `kind`, if it has one, with its settings bound."""
    if kind.directory not in context.plugins:
        return None
    module = load_plugin(kind.directory, context.plugins[kind.directory])
    return partial(getattr(module, kind.entry_point), **context.plugin_settings.get(kind.directory, {}))


def load_augmentation(context: RunContext) -> Callable[..., Tensor] | None:
    return _load_entry_point(context, AUGMENTATION_PLUGINS)


def make_augmenter(
    settings: TaggingSettings, frontend: Frontend, spectra: Tensor, mean: float, generator: np.random.Generator
) -> Augmenter | WaveformAugmenter:
    """Return the built-in augmentation. `spectra` and `mean` are the training windows' mean spectra and mean."""
    if frontend.is_waveform:
        crop_samples = settings.crop_frames and settings.crop_frames * frontend.hop
        return WaveformAugmenter(frontend.samples, crop_samples, generator, spectra.device)
    mask_db = mean if settings.mask_fill == "dataset_mean" else None
    prefers_loud_frames = settings.crop_position == "loud"
    return Augmenter(
        frontend.frames, spectra, mask_db, generator, settings.crop_frames, prefers_loud_frames=prefers_loud_frames
    )


def make_network_config(
    context: RunContext, frontend: Frontend, class_count: int, mean: float, std: float, *, bf16: bool
) -> NetworkConfig:
    """Describe the network of a run, or of its teacher. `mean` and `std` are those of the training windows."""
    settings = build_dataclass(TaggingSettings, context.settings)
    # A fine-tuned encoder normalises its input as in its pretraining.
    mean_and_std = (mean, std) if settings.standardise and not settings.fine_tune else (0.0, 1.0)
    if not (encoder_class := _load_entry_point(context, NETWORK_PLUGINS)):
        return NetworkConfig(settings.network, class_count, *mean_and_std, bf16, bands=frontend.bands)

    def make_encoder() -> nn.Module:
        if settings.encoder_learning_rate:
            return FineTunedEncoder(frontend, encoder_class, settings.encoder_learning_rate / settings.learning_rate)
        return PluginEncoder(encoder_class(frontend.bands))

    return NetworkConfig(settings.network, class_count, *mean_and_std, bf16, make_encoder, frontend.bands)
