"""Views of a pretrained encoder's output: subsampled frames, with random dimensions replaced by another clip's."""

import torch
from torch import Tensor

# A view has FRAMES frames. A strong one spans a fraction of the clip, and swaps each dimension with a probability.
FRAMES, STRONG_SPAN_FRACTION, SWAP_PROBABILITY = 12, 0.7, 0.3


def augment(clips: Tensor, *, strong: bool) -> Tensor:
    """Map `clips`, shape `(batch, time, dim)`, to a view, shape `(batch, FRAMES, dim)` whether weak or `strong`."""
    batch_size, frame_count, dimension_count = clips.shape
    span = frame_count * (STRONG_SPAN_FRACTION if strong else 1)
    starts = torch.rand(batch_size, 1, device=clips.device) * frame_count
    frame_indices = (starts + torch.arange(FRAMES, device=clips.device) * span / FRAMES).long() % frame_count
    view = clips[torch.arange(batch_size, device=clips.device).unsqueeze(1), frame_indices]
    if not strong:
        return view
    swap_mask = torch.rand(batch_size, 1, dimension_count, device=clips.device) < SWAP_PROBABILITY
    return view.lerp(view.roll(1, 0), swap_mask.float())
