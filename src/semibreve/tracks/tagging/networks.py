"""The tagging networks. Feature maps have shape `(batch, channels, time, n_mels)`, in channels-last memory format.

Each first convolution runs in fp32: a small input perturbation, such as an adversarial one, would be lost in bf16.
A max-pool comes before its ReLU, which gives the same result on a quarter of the values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from semibreve.core.errors import SemibreveError
from semibreve.nn.layers import ConvBatchNorm2d, PooledStem


@dataclass(frozen=True)
class NetworkConfig:
    """Every field but `make_encoder` is stored in a record's `network`."""

    name: str
    classes: int
    #: The mean and standard deviation that standardise the input.
    mean: float
    deviation: float
    bf16: bool
    #: Builds the encoder, if `name` is a file in `networks/`.
    make_encoder: Callable[[], nn.Module] | None = None
    #: The size of the input's last dimension (`n_mels`).
    bands: int = 64


def _view_channels_last(feature_maps: Tensor) -> Tensor:
    """An fp32 view, shape `(batch, time, n_mels, channels)`. A reduction over it has a channels-last gradient."""
    return feature_maps.permute(0, 2, 3, 1).float()


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            ConvBatchNorm2d(in_channels, out_channels, stride),
            nn.ReLU(inplace=True),
            ConvBatchNorm2d(out_channels, out_channels),
        )
        self.shortcut = ConvBatchNorm2d(in_channels, out_channels, stride, size=1) if stride > 1 else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.branch(inputs).add_(self.shortcut(inputs)).relu_()
        return outputs


class WideResNet(nn.Module):
    """The paper's "Wide ResNet 28-2", as its authors implemented it."""

    width = 128

    def __init__(self) -> None:
        super().__init__()
        self.first = PooledStem(32)
        blocks = [
            ResidualBlock(in_channels, out_channels, stride)
            if index == 0
            else ResidualBlock(out_channels, out_channels, 1)
            for in_channels, out_channels, stride in [(32, 32, 1), (32, 64, 2), (64, 128, 2)]
            for index in range(4)
        ]
        self.rest = nn.Sequential(nn.ReLU(inplace=True), *blocks)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, inputs: Tensor, precision: torch.dtype) -> Tensor:
        feature_maps = self.rest(self.first(inputs.unsqueeze(-1).permute(0, 3, 1, 2), precision))
        return _view_channels_last(feature_maps).mean((1, 2))


class SmallCNN(nn.Module):
    """Five convolutions, about 70,000 parameters."""

    width = 128

    def __init__(self) -> None:
        super().__init__()
        self.first = ConvBatchNorm2d(2, 16, stride=2)
        relu, pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.rest = nn.Sequential(
            relu,
            *[ConvBatchNorm2d(16, 32), pool, relu],
            *[ConvBatchNorm2d(32, 32), relu],
            *[ConvBatchNorm2d(32, 64), pool, relu],
            *[ConvBatchNorm2d(64, 64), relu],
        )

    def compute_feature_maps(self, inputs: Tensor, precision: torch.dtype) -> Tensor:
        """Map shape `(batch, time, n_mels)` to about `(batch, 64, time / 8, n_mels / 8)`."""
        # A second channel holds each band's coordinate (as in CoordConv), since a convolution is shift-equivariant.
        coordinates = torch.linspace(-1, 1, inputs.shape[-1], device=inputs.device).expand_as(inputs)
        channels = torch.view_as_real(torch.complex(inputs, coordinates))  # Three times as fast as torch.stack.
        feature_maps: Tensor = self.rest(self.first(channels.permute(0, 3, 1, 2), precision))
        return feature_maps

    def compute_frame_features(self, feature_maps: Tensor) -> Tensor:
        """Map `feature_maps` to shape `(batch, time, width / 2)`, in fp32."""
        return _view_channels_last(feature_maps).mean(2)

    def forward(self, inputs: Tensor, precision: torch.dtype) -> Tensor:
        frame_features = self.compute_frame_features(self.compute_feature_maps(inputs, precision))
        return torch.cat([frame_features.mean(1), frame_features.amax(1)], dim=1)


class BandCNN(SmallCNN):
    """`SmallCNN` with a frequency-preserving head, about 135,000 parameters for 64 bands.

    Each frame also gets a linear projection of all its bands and channels, so a feature can depend on its frequency.
    """

    projection_width = 128
    width = SmallCNN.width + 2 * projection_width

    def __init__(self, band_count: int) -> None:
        super().__init__()
        pooled_band_count = (band_count + 1) // 2 // 4
        self.projection = ConvBatchNorm2d(SmallCNN.width // 2 * pooled_band_count, self.projection_width, size=1)

    def compute_frame_features(self, feature_maps: Tensor) -> Tensor:
        flattened = feature_maps.permute(0, 2, 3, 1).flatten(2).unsqueeze(2).permute(0, 3, 1, 2)
        projected = _view_channels_last(self.projection(flattened).relu()).squeeze(2)
        return torch.cat([projected, super().compute_frame_features(feature_maps)], dim=2)


class PluginEncoder(nn.Module):
    """Wraps the `Encoder` of a file in `networks/`. It runs in fp32, since it may not be stable in bf16."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.width = encoder.width

    def forward(self, inputs: Tensor, _: torch.dtype) -> Tensor:
        features: Tensor = self.encoder(inputs)
        if features.shape != (len(inputs), self.width):
            code = self.encoder.forward.__code__
            raise SemibreveError(
                f"{code.co_filename}:{code.co_firstlineno}: forward() must return {self.width} features for each clip: "
                f"expected shape {(len(inputs), self.width)}, got {tuple(features.shape)}."
            )
        return features


ENCODERS: dict[str, Callable[[NetworkConfig], nn.Module]] = {
    "band_cnn": lambda config: BandCNN(config.bands),
    "small_cnn": lambda _: SmallCNN(),
    "wide_resnet": lambda _: WideResNet(),
}


class Network(nn.Module):
    """An encoder (backbone) and a linear classifier. Inputs and outputs are fp32 at any internal `precision`."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.precision = torch.bfloat16 if config.bf16 else torch.float32
        self.encoder: Any = config.make_encoder() if config.make_encoder else ENCODERS[config.name](config)
        self.width = cast("int", self.encoder.width)
        self.classifier = nn.Linear(self.width, config.classes)
        if not config.make_encoder:
            self.to(memory_format=torch.channels_last)

    def embed(self, inputs: Tensor) -> Tensor:
        """Map `inputs` in decibels, shape `(batch, time, n_mels)`, to the classifier's features, `(batch, width)`."""
        standardised = (inputs - self.config.mean) / self.config.deviation
        features: Tensor = self.encoder(standardised, self.precision)
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` in decibels, shape `(batch, time, n_mels)`, to logits, shape `(batch, num_classes)`."""
        logits: Tensor = self.classifier(self.embed(inputs))
        return logits
