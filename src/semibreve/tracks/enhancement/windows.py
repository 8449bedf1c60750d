"""Overlap-add inference over fixed-length windows, for any input length. Evaluation and `predict` both use it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class OverlapAddProcessor:
    """Applies `enhance` to cross-faded windows. It accepts blocks of any size and buffers at most two windows.

    `enhance` maps `(1, window_length)` to the same shape. The total output length equals the total input length.
    """

    def __init__(self, enhance: Callable[[Tensor], Tensor], window_length: int) -> None:
        self.enhance = enhance
        self.window_length = window_length
        self.hop_length = window_length - window_length // 4
        self.fade_in = np.sin(np.linspace(0, np.pi / 2, window_length - self.hop_length, dtype=np.float32)) ** 2
        self.history = self.buffer = self.overlap = np.zeros(0, np.float32)

    def _enhance_window(self, samples: np.ndarray) -> np.ndarray:
        return self.enhance(torch.tensor(samples).unsqueeze(0))[0].cpu().numpy()

    def _cross_fade(self, samples: np.ndarray) -> np.ndarray:
        overlap_length = len(self.overlap)
        return np.concatenate(
            [
                self.overlap + self.fade_in[:overlap_length] * (samples[:overlap_length] - self.overlap),
                samples[overlap_length:],
            ]
        )

    def feed(self, samples: np.ndarray) -> np.ndarray:
        """Append `samples`, and return the output samples that are now final."""
        self.buffer = np.concatenate([self.buffer, samples], dtype=np.float32)
        outputs = [self.overlap[:0]]
        while len(self.buffer) > self.window_length:
            output, self.overlap = np.split(
                self._cross_fade(self._enhance_window(self.buffer[: self.window_length])), [self.hop_length]
            )
            self.history, self.buffer = np.split(self.buffer, [self.hop_length])
            outputs.append(output)
        return np.concatenate(outputs)

    def finish(self) -> np.ndarray:
        """Return the remaining output. The last window extends back over earlier input.

        A recording shorter than a window is padded by reflection, because zeros would lower the estimated noise floor.
        """
        window = np.concatenate([self.history, self.buffer])[-self.window_length :]
        pending_count = len(self.buffer)
        if not pending_count:
            return window
        enhanced = self._enhance_window(np.pad(window, (0, self.window_length - len(window)), "symmetric"))
        return self._cross_fade(enhanced[len(window) - pending_count : len(window)])

    def process_final(self, samples: np.ndarray) -> np.ndarray:
        """Feed `samples` as the last block, and return all remaining output."""
        return np.concatenate([self.feed(samples), self.finish()])
