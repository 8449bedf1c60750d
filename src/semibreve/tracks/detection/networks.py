"""The word detector: a query's phones attend to a window's frames, and a small GRU classifies the result."""

import torch
from torch import Tensor, nn

from semibreve.data.pronunciation import PHONES
from semibreve.nn.gru import make_reversal_indices, run_bidirectional, run_grus
from semibreve.tracks.speech.logmel import N_MELS
from semibreve.tracks.speech.recogniser import STRIDE, Recogniser


class Detector(nn.Module):
    """An attention-based keyword spotter. If `encoder` is None, its input is stacked log-mel frames."""

    def __init__(self, width: int, encoder: Recogniser | None) -> None:
        super().__init__()
        self.encoder = encoder
        input_size = encoder.width if encoder else STRIDE * N_MELS
        self.frames = nn.Sequential(nn.LayerNorm(input_size), nn.Linear(input_size, width))
        self.context = nn.ModuleList(nn.GRU(width, width // 2) for _ in range(2))
        self.phones = nn.Embedding(len(PHONES), width)
        self.spelling = nn.GRU(width, width)
        self.reader = nn.GRU(width + 3, width)
        self.answer = nn.Linear(width, 1)

    def _compute_keys(self, features: Tensor) -> Tensor:
        if self.encoder:
            *_, hidden, _ = self.encoder.iterate_activations(features)
        else:
            hidden = features.unflatten(1, (-1, STRIDE)).flatten(2)
        frames = self.frames(hidden).transpose(0, 1)
        reversal_indices = make_reversal_indices(
            torch.full((len(features),), len(frames), device=frames.device), len(frames)
        )
        keys: Tensor = frames + run_bidirectional(list(self.context), frames, reversal_indices)
        return keys.transpose(0, 1)

    def forward(self, features: Tensor, words: Tensor) -> Tensor:
        """Return logits `(batch, queries)`.

        `features` has shape `(batch, time, n_mels)`. `words` holds zero-padded phone IDs, `(batch, queries,
        max_phones)`.
        """
        return self.forward_with_attention(features, words)[0]

    def forward_with_attention(self, features: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of `forward`, and the attention weights `(batch, queries, max_phones, frames)`."""
        keys = self._compute_keys(features).unsqueeze(1)
        phones = self.phones(words)

        def run_over_phones(gru: nn.GRU, inputs: Tensor) -> Tensor:
            (outputs,) = run_grus([gru], [inputs.flatten(0, 1).transpose(0, 1)])
            return outputs.transpose(0, 1).reshape(*words.shape, -1)

        queries = phones + run_over_phones(self.spelling, phones)
        attention_logits = queries @ keys.mT / keys.shape[-1] ** 0.5
        attention = attention_logits.softmax(3)
        # The gaps between expected frame positions show whether the phones are in order and adjacent.
        positions = attention @ torch.arange(keys.shape[2], device=keys.device, dtype=keys.dtype).unsqueeze(1)
        gaps = (positions.diff(dim=2, prepend=positions[:, :, :1]) / 8).tanh()
        match_features = torch.cat(
            [(attention @ keys) * queries, attention_logits.logsumexp(3, keepdim=True) / 4, gaps, gaps.square()], 3
        )
        logits: Tensor = self.answer(run_over_phones(self.reader, match_features)).squeeze(3)
        return logits.gather(2, (words > 0).sum(2, keepdim=True) - 1).squeeze(2), attention
