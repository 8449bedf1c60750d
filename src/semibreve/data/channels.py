"""Selecting a channel, and downmixing to one waveform without phase cancellation."""

import numpy as np

from semibreve.core.errors import SemibreveError

# The mean of n uncorrelated channels has 1/n of their mean power. Below this fraction of that, they cancel.
MIN_DOWNMIX_POWER_RATIO = 0.5
# Relative to the strongest channel.
MIN_CHANNEL_POWER_RATIO = 0.25


def select_channel(block: np.ndarray, channel: int | None) -> np.ndarray:
    """Keep the 1-based `channel` of a `(frames, channels)` block. A mono block is returned unchanged."""
    channel_count = block.shape[1]
    if channel is None or channel_count == 1:
        return block
    if channel > channel_count:
        raise SemibreveError(f"channel={channel}, but the recording has {channel_count} channels")
    return np.ascontiguousarray(block[:, channel - 1 : channel])


def average_channels(block: np.ndarray) -> np.ndarray:
    """Return the mean waveform of a `(frames, channels)` block."""
    return block.mean(1, dtype=np.float64).astype(np.float32) if block.shape[1] > 1 else block.ravel()


class Downmixer:
    """Streaming downmix: the mean of the channels, or the first strong channel if the mean so far cancels."""

    def __init__(self) -> None:
        self._channel_energy = np.zeros(1)
        self._mean_energy = 0.0

    def mix_block(self, block: np.ndarray) -> np.ndarray:
        """Map shape `(frames, channels)` to `(frames,)`."""
        mean = average_channels(block)
        if block.shape[1] == 1:
            return mean
        self._channel_energy = energy = self._channel_energy + np.einsum("fc,fc->c", block, block)
        self._mean_energy += float(np.einsum("f,f->", mean, mean))
        if self._mean_energy >= MIN_DOWNMIX_POWER_RATIO * energy.mean() / len(energy):
            return mean
        # Not the strongest: a noisy file and its clean file must give the same channel.
        return np.ascontiguousarray(block[:, np.argmax(energy >= MIN_CHANNEL_POWER_RATIO * energy.max())])
