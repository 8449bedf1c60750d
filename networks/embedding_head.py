"""One hidden layer on each frame of a pretrained encoder's output, then mean and max pooling over time."""

import torch
from torch import Tensor, nn


class Encoder(nn.Module):
    width = 256

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(bands), nn.Linear(bands, self.width // 2), nn.ReLU())

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, shape `(batch, time, bands)`, to features, shape `(batch, width)`."""
        frame_features = self.layers(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        return torch.cat([frame_features.mean(1), frame_features.amax(1)], dim=1)
