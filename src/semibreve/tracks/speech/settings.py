"""The recipe settings of the speech tracks. Planning imports this module, so it must not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from semibreve.core.config import Count, Positive, Share
from semibreve.core.errors import SemibreveError
from semibreve.training.config import TrainingSettings


@dataclass(frozen=True)
class ReadingSettings(TrainingSettings):
    gru_layers: Count
    width: Count
    #: A BiGRU's hidden size per direction.
    direction_width: Count
    #: The channel count of the perceptual model's first block. The second block has twice as many.
    channels: Count
    dropout: Share
    augment: bool
    #: A pretrained encoder, whose embeddings of the training speech come with each batch.
    teacher_encoder: str | None


@dataclass(frozen=True)
class RecogniserSource:
    """Settings of the reading-track runs that train another track's recognisers."""

    #: None means the dependent run's dataset.
    recogniser_dataset: str | None
    recogniser_recipe: str
    #: None means the dependent run's `steps` if the user set that, else the `steps` of `recogniser_recipe`.
    recogniser_steps: Count | None


@dataclass(frozen=True)
class EnhancementSettings(TrainingSettings, RecogniserSource):
    network: Literal["small", "wide_resnet", "dnn", "aecnn", "transformer"]
    #: The length of a training crop, and of an inference window.
    clip_seconds: Positive
    #: The magnitude compression of the spectrograms that the loss compares.
    spectrum: Literal["log", "compressed"]
    #: Whether to apply speed perturbation and random equalisation to speech before mixing it with noise.
    augment: bool
    word_recogniser: Literal["wav2vec2-base-960h"] | None

    def __post_init__(self) -> None:
        if not 0.25 <= self.clip_seconds <= 30:
            raise SemibreveError(f"clip_seconds must be from 0.25 to 30, not {self.clip_seconds:g}.")


@dataclass(frozen=True)
class DetectionSettings(TrainingSettings, RecogniserSource):
    width: Count

    def __post_init__(self) -> None:
        if self.width % 2:
            raise SemibreveError(f"width is split between two GRU directions, so it must be even, not {self.width}.")
