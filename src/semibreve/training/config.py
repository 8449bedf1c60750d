"""The training settings common to all tracks. Planning imports this module, so it must not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from semibreve.core.config import Count, Positive, Share, Weight


@dataclass(frozen=True)
class TrainingSettings:
    batch_size: Count
    epochs: Count | None
    steps: Count | None
    #: AdamW, or SGD with Nesterov momentum.
    optimizer: Literal["adamw", "sgd"]
    learning_rate: Positive
    #: The fraction of the steps spent on learning-rate warmup.
    warm_up: Share
    weight_decay: Weight
    #: The `max_norm` for gradient clipping, or None for no clipping.
    gradient_limit: Positive | None
    #: The decay of the weights' exponential moving average (EMA), or 0 for no EMA.
    averaging: Share
    device: Literal["auto", "cpu", "cuda"]
    threads: Count
    checkpoint_seconds: Positive
