"""The enhancement networks, from noisy to enhanced waveforms. All except AECNN predict a time-frequency mask."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from semibreve.tracks.enhancement.spectra import (
    N_BINS,
    TARGET_RMS,
    compute_istft,
    compute_magnitudes,
    compute_rms_scale,
    compute_stft,
)

#: Input lengths are multiples of this, which every network's stride divides and which keeps the FFT fast.
LENGTH_MULTIPLE = 2048


class MaskingNetwork(nn.Module):
    """Base class of the networks that multiply the noisy STFT by a real-valued mask."""

    def predict_mask(self, magnitude: Tensor) -> Tensor:
        """Map STFT magnitudes `(batch, frames, bins)` to a mask of the same shape."""
        raise NotImplementedError

    def forward(self, noisy: Tensor) -> Tensor:
        spectra = compute_stft(noisy)
        masked = torch.view_as_real(spectra) * self.predict_mask(compute_magnitudes(spectra)).unsqueeze(-1)
        return compute_istft(torch.view_as_complex(masked))


class TemporalBlock(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(3 * width, width)

    def forward(self, frames: Tensor) -> Tensor:
        dilation = self.dilation
        activations = self.norm(frames).relu()
        padded = functional.pad(activations, (0, 0, dilation, dilation))
        outputs: Tensor = frames + self.linear(
            torch.cat([padded[:, : -2 * dilation], activations, padded[:, 2 * dilation :]], 2)
        )
        return outputs


def _convolve_channels_last(convolution: nn.Module, feature_maps: Tensor) -> Tensor:
    """Apply a 2-D `convolution` to channels-last feature maps `(batch, frames, frequency, channels)`."""
    outputs: Tensor = convolution(feature_maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return outputs


class SmallUNet(MaskingNetwork):
    """A U-Net over frequency around dilated convolutions over time.

    Its inputs include each bin's level above its estimated noise floor, which varies little with noise type or speaker.
    The parameter `places` is a learned positional embedding over frequency.
    """

    PATCH_SIZE = 4
    FINE_CHANNELS = 24
    COARSE_CHANNELS = 32
    WIDTH = 128
    #: A mask of zero causes spectral holes, which are perceptually worse than residual noise.
    MASK_FLOOR = 0.02

    def __init__(self) -> None:
        super().__init__()
        patch_size = self.PATCH_SIZE
        fine_channels = self.FINE_CHANNELS
        coarse_channels = self.COARSE_CHANNELS
        coarse_bins = (N_BINS - 1) // patch_size // patch_size
        self.first = nn.Conv2d(2 * patch_size, fine_channels, 3, padding=1)
        self.places = nn.Parameter(torch.zeros(patch_size * coarse_bins, fine_channels))
        self.down = nn.Linear(patch_size * fine_channels, coarse_channels)
        self.up = nn.Linear(coarse_channels, patch_size * fine_channels)
        self.across = nn.Sequential(
            nn.Linear(coarse_bins * coarse_channels, self.WIDTH),
            *(TemporalBlock(self.WIDTH, dilation) for dilation in (1, 2, 4, 8, 16, 1)),
            nn.LayerNorm(self.WIDTH),
            nn.Linear(self.WIDTH, coarse_bins * coarse_channels),
        )
        self.refine = nn.Conv2d(fine_channels, fine_channels, 3, padding=1)
        self.last = nn.Linear(fine_channels, patch_size)
        self.to(memory_format=torch.channels_last)

    def predict_mask(self, magnitude: Tensor) -> Tensor:
        batch_size, frame_count, _ = magnitude.shape
        levels = (magnitude[..., :-1] + 1e-3).log()
        noise_floor = levels[:, : frame_count // 8 * 8].unflatten(1, (-1, 8)).mean(2).amin(1, keepdim=True)
        input_features = [(levels + 2) / 2, (levels - noise_floor - 1) / 1.5]
        inputs = torch.cat([feature.unflatten(2, (-1, self.PATCH_SIZE)) for feature in input_features], 3)
        fine = (_convolve_channels_last(self.first, inputs) + self.places).relu_()
        coarse = self.down(fine.reshape(batch_size, frame_count, -1, self.PATCH_SIZE * self.FINE_CHANNELS)).relu()
        coarse = (coarse + self.across(coarse.flatten(2)).view_as(coarse)).relu_()
        fine = (fine + self.up(coarse).view_as(fine)).relu_()
        logits = self.last(_convolve_channels_last(self.refine, fine).relu()).flatten(2)
        return self.MASK_FLOOR + (1 - self.MASK_FLOOR) * torch.cat([logits, logits[..., -1:]], 2).sigmoid()


class SqueezeExcitationBlock(nn.Module):
    """A residual block with squeeze-and-excitation, which downsamples frequency by 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(in_channels, out_channels, 3, (1, 2), 1)
        units = [
            (nn.BatchNorm2d(out_channels), nn.GELU(), nn.Conv2d(out_channels, out_channels, 3, padding=1))
            for _ in range(2)
        ]
        self.branch = nn.Sequential(*units[0], *units[1])
        self.excitation = nn.Sequential(
            nn.Linear(out_channels, out_channels), nn.ReLU(), nn.Linear(out_channels, out_channels), nn.Sigmoid()
        )

    def forward(self, inputs: Tensor) -> Tensor:
        downsampled = self.down(inputs)
        residual = self.branch(downsampled)
        outputs: Tensor = downsampled + residual * self.excitation(residual.mean((2, 3)))[..., None, None]
        return outputs


class WideResNet(MaskingNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(SqueezeExcitationBlock(*sizes) for sizes in pairwise([1, 128, 128, 256, 256, 512, 512]))
        )
        dense = [(nn.Linear(in_features, 1024), nn.LayerNorm(1024), nn.GELU()) for in_features in (512 * 5, 1024)]
        self.dense = nn.Sequential(*dense[0], *dense[1], nn.Linear(1024, N_BINS))
        self.to(memory_format=torch.channels_last)

    def predict_mask(self, magnitude: Tensor) -> Tensor:
        frames = self.blocks(magnitude.log1p().unsqueeze(1)).permute(0, 2, 3, 1).flatten(2)
        # `clamp` has zero gradient outside [0, 1], so the mask is initialised near 0.5.
        mask: Tensor = (self.dense(frames) / 4 + 0.5).clamp(0, 1)
        return mask


class DNN(MaskingNetwork):
    CONTEXT_FRAMES = 11
    WIDTH = 2048

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.Conv1d(N_BINS, self.WIDTH, self.CONTEXT_FRAMES, padding="same"),
                nn.BatchNorm1d(self.WIDTH),
                nn.ReLU(),
            ),
            *(nn.Conv1d(self.WIDTH, self.WIDTH, 1), nn.BatchNorm1d(self.WIDTH), nn.ReLU()),
            *(nn.Conv1d(self.WIDTH, N_BINS, 1), nn.Sigmoid()),
        )

    def predict_mask(self, magnitude: Tensor) -> Tensor:
        mask: Tensor = self.layers(magnitude.log1p().mT).mT
        return mask


class Transformer(MaskingNetwork):
    WIDTH = 256
    ENHANCED_FRACTION = 0.7

    def __init__(self) -> None:
        super().__init__()
        # The convolution serves as the positional encoding.
        self.first = nn.Conv1d(N_BINS, self.WIDTH, 5, padding="same")
        self.last = nn.Linear(self.WIDTH, N_BINS)
        layers = (nn.TransformerEncoderLayer(self.WIDTH, 8, 512, batch_first=True, norm_first=True) for _ in range(8))
        self.layers = nn.Sequential(*layers, nn.LayerNorm(self.WIDTH))

    def predict_mask(self, magnitude: Tensor) -> Tensor:
        mask: Tensor = self.last(self.layers(self.first(magnitude.log1p().mT).mT)).sigmoid()
        return mask if self.training else self.ENHANCED_FRACTION * mask + 1 - self.ENHANCED_FRACTION


class AECNN(nn.Module):
    """A waveform U-Net: nine strided convolutions of kernel size 11, nine transposed ones, and skip connections."""

    def __init__(self) -> None:
        super().__init__()
        sizes = list(pairwise([1, *[64] * 3, *[128] * 3, *[256] * 3]))
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv1d(outer_channels, inner_channels, 11, 2, 5), nn.PReLU())
            for outer_channels, inner_channels in sizes
        )
        self.up = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose1d(inner_channels * (2 if depth else 1), outer_channels, 11, 2, 5, 1),
                nn.PReLU() if outer_channels > 1 else nn.Identity(),
            )
            for depth, (outer_channels, inner_channels) in enumerate(reversed(sizes))
        )

    def forward(self, noisy: Tensor) -> Tensor:
        skips = [noisy.unsqueeze(1) / TARGET_RMS]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        feature_maps = skips.pop()
        for layer in self.up:
            feature_maps = torch.cat([layer(feature_maps), skips.pop()], 1)
        return TARGET_RMS * feature_maps.sum(1)


NETWORKS = {"small": SmallUNet, "wide_resnet": WideResNet, "dnn": DNN, "aecnn": AECNN, "transformer": Transformer}


class Enhancer(nn.Module):
    """Maps 16 kHz waveforms `(batch, samples)` to the same shape. It is equivariant to the input's gain."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.body = NETWORKS[name]()

    def forward(self, noisy: Tensor) -> Tensor:
        scale = compute_rms_scale(noisy)
        enhanced: Tensor = self.body(noisy / scale) * scale
        return enhanced
