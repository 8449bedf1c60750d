"""The interface of a reading method: its task and its batch type."""

from dataclasses import dataclass

import torch
from torch import Tensor

from semibreve.core.config import build_dataclass
from semibreve.data.pronunciation import BLANK
from semibreve.tracks.base import RunContext
from semibreve.tracks.speech.recogniser import (
    STRIDE,
    Recogniser,
    RecogniserConfig,
    RecogniserKind,
    count_output_frames,
    make_length_mask,
)
from semibreve.tracks.speech.settings import ReadingSettings
from semibreve.tracks.speech.task import SpeechTask, ctc_loss
from semibreve.training.rng import RandomStreams


@dataclass(frozen=True)
class Utterances:
    """A padded batch of training utterances."""

    #: Log-mel features in 10 ms frames, of shape `(batch, time, n_mels)`.
    features: Tensor
    #: The number of valid frames, of shape `(batch,)`.
    lengths: Tensor
    #: The sum over mel bins before SpecAugment, of shape `(batch, time)`.
    energy: Tensor
    #: The prompts' phone IDs, zero-padded, of shape `(batch, max_phones)`.
    phones: Tensor
    #: The number of phones in each prompt (CTC's target lengths), of shape `(batch,)`.
    counts: Tensor
    #: The `teacher_encoder`'s embedding of each output frame's audio, of shape `(batch, frames, embedding_width)`.
    #: It is zero for a test utterance, which only a run without a fold trains on.
    embeddings: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """Return the masked mean of `values` `(batch, frames)` over the output frames that are not padding."""
        mask = make_length_mask(count_output_frames(self.lengths), values.shape[1])
        return values.where(mask, 0).sum() / mask.sum()


def detect_speech_frames(energy: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return two masks `(batch, frames)`: the output frames above the utterance's mean energy, and the valid ones."""
    frame_energy = energy[:, : energy.shape[1] // STRIDE * STRIDE].unflatten(1, (-1, STRIDE)).mean(2)
    is_valid = make_length_mask(lengths // STRIDE, frame_energy.shape[1])
    return is_valid & (
        frame_energy > frame_energy.where(is_valid, 0).sum(1, keepdim=True) / is_valid.sum(1, keepdim=True)
    ), is_valid


class ReadingTask(SpeechTask):
    """The networks and losses that are available to a reading method."""

    def __init__(self, context: RunContext, streams: RandomStreams, embedding_width: int) -> None:
        super().__init__(context, streams)
        #: The width of a batch's `embeddings`, which is 0 without a `teacher_encoder`.
        self.embedding_width = embedding_width
        self._settings = build_dataclass(ReadingSettings, context.settings)

    def network(self, kind: RecogniserKind = "unigru") -> Recogniser:
        """Return a new recogniser of the architecture `kind`, with the recipe's sizes."""
        settings = self._settings
        width = settings.width if kind == "unigru" else settings.direction_width
        return self._build_seeded(
            lambda: Recogniser(RecogniserConfig(kind, settings.gru_layers, width, settings.channels, settings.dropout))
        )

    def supervised_loss(self, log_probabilities: Tensor, batch: Utterances) -> Tensor:
        """Return the CTC loss per phone of `log_probabilities` `(batch, frames, n_phones)` against the prompts."""
        return ctc_loss(log_probabilities, count_output_frames(batch.lengths), batch.phones, batch.counts)

    def alignment_loss(self, log_probabilities: Tensor, batch: Utterances) -> Tensor:
        """Return the mean of -log P(not blank) above the utterance's mean energy, and of -log P(blank) elsewhere.

        `log_probabilities` has shape `(batch, frames, n_phones)`. Padding frames are excluded.
        """
        is_speech, is_valid = detect_speech_frames(batch.energy, batch.lengths)
        frames = log_probabilities[:, : is_speech.shape[1]]
        target_log_probs = torch.where(is_speech, frames[..., BLANK + 1 :].logsumexp(2), frames[..., BLANK])
        return -target_log_probs.where(is_valid, 0).sum() / is_valid.sum()
