"""A network whose first stage is a pretrained encoder that trains."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from semibreve.features.backbone import Backbone
from semibreve.features.config import Frontend
from semibreve.features.pretrained import convert_to_model_inputs
from semibreve.tracks.tagging.networks import PluginEncoder


class FineTunedEncoder(nn.Module):
    """The pretrained `backbone`, and the network plugin as its `head`, on the embeddings that a frozen one gives."""

    def __init__(self, frontend: Frontend, make_head: Callable[[int], nn.Module], learning_rate_scale: float) -> None:
        super().__init__()
        self.input_kind = str(frontend.encoder_input)
        # The head's initial weights must not depend on the random numbers that a version of transformers draws.
        with torch.random.fork_rng(devices=[]):
            # Fused attention has a non-deterministic backward pass on CUDA.
            self.backbone = Backbone(str(frontend.encoder), frontend.revision, attn_implementation="eager").train()
        self.backbone.learning_rate_scale = learning_rate_scale  # type: ignore[assignment]
        self.head = PluginEncoder(make_head(self.backbone.width))
        self.width = self.head.width

    def forward(self, inputs: Tensor, precision: torch.dtype) -> Tensor:
        """Map the stored `inputs`, shape `(batch, time, n_mels)` or `(batch, samples, 1)`, to `(batch, width)`."""
        model_inputs = convert_to_model_inputs(inputs, self.input_kind, self.backbone.processor)
        # A CUDA graph cannot capture autocast's cache of weights.
        with torch.autocast(inputs.device.type, torch.bfloat16, precision == torch.bfloat16, cache_enabled=False):
            embeddings = self.backbone(model_inputs)
        features: Tensor = self.head(embeddings, precision)
        return features
