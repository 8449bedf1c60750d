"""The settings of a tagging recipe. Planning imports this module, so it must not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from semibreve.core.config import Count, Positive, Share, Weight
from semibreve.core.errors import SemibreveError
from semibreve.data.splits.budgets import SplitSettings
from semibreve.features.config import MIN_FRAMES, FeatureSettings
from semibreve.training.config import TrainingSettings

NETWORKS = ("band_cnn", "small_cnn", "wide_resnet")
MAX_UNLABELLED_BATCH_SIZE = 32_768


@dataclass(frozen=True)
class TaggingSettings(FeatureSettings, SplitSettings, TrainingSettings):
    #: One of `NETWORKS`, or a file in `networks/`.
    network: str
    #: The peak learning rate of a fine-tuned encoder's weights. `learning_rate` is that of the rest.
    encoder_learning_rate: Positive | None
    standardise: bool
    augment: bool
    #: The length of a built-in view. With None, or a shorter window, a view is as long as the window.
    crop_frames: Count | None
    #: Where a built-in view is cropped: anywhere, or around a frame that is sampled by its amplitude.
    crop_position: Literal["uniform", "loud"]
    #: The level that fills the masks of a built-in view: the training set's mean, or the view's own.
    mask_fill: Literal["dataset_mean", "view_mean"]
    #: The fraction of clips that get the weak view instead, if a method's first augmented labelled view is strong.
    weak_fraction: Share
    #: A file in `augmentations/`, which replaces the built-in spectrogram augmentation.
    augmentation: str | None
    #: The alpha of mixup on labelled batches. 0 disables it.
    mixup: Weight
    #: The unlabelled batch size divided by `batch_size` (USB's `uratio`). With None, the two share `batch_size`.
    unlabelled_ratio: Positive | None
    #: In place of `steps` or `epochs`: the step count grows with the training set, up to this limit.
    max_steps: Count | None
    label_smoothing: Share
    #: Also record the best epoch on the test fold, unranked.
    best_epoch: bool | None
    precision: Literal["auto", "bf16", "fp32"]

    def __post_init__(self) -> None:
        FeatureSettings.__post_init__(self)
        SplitSettings.__post_init__(self)
        if self.sample_rate and self.clip_seconds and not self.encoder:
            # This raises if the frame count is out of range.
            self.resolve([], [])
        if self.fine_tune != bool(self.encoder_learning_rate):
            raise SemibreveError("Set encoder_learning_rate with fine_tune=true, and only then.")
        if self.crop_frames and self.crop_frames < MIN_FRAMES:
            raise SemibreveError(f"crop_frames must be at least {MIN_FRAMES}, or none, not {self.crop_frames}.")
        if self.batch_size * (self.unlabelled_ratio or 0) > MAX_UNLABELLED_BATCH_SIZE:
            raise SemibreveError(
                f"batch_size={self.batch_size} times unlabelled_ratio={self.unlabelled_ratio:g} exceeds the limit of "
                f"{MAX_UNLABELLED_BATCH_SIZE:,} unlabelled clips in a batch."
            )
