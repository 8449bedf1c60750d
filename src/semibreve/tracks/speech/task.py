"""The base class and CTC loss of the speech tracks' tasks."""

from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from semibreve.core.errors import SemibreveError, make_unknown_name_error
from semibreve.features.speech_store import SpeechStore, Utterance
from semibreve.tracks.base import RunContext
from semibreve.tracks.speech.recogniser import Recogniser, load_recogniser
from semibreve.training.rng import RandomStreams


def ctc_loss(log_probs: Tensor, input_lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Return the CTC loss per target phone. It is computed on the CPU, because the CUDA kernel is nondeterministic.

    `log_probs` has shape `(batch, frames, n_phones)`, `targets` `(batch, max_phones)`, and both lengths `(batch,)`.
    """
    time_major = log_probs.transpose(0, 1).cpu()
    total = functional.ctc_loss(
        time_major, targets.cpu(), input_lengths.cpu(), target_lengths.cpu(), reduction="sum", zero_infinity=True
    )
    return total.to(target_lengths.device) / target_lengths.sum()


def get_transcribed_utterances(
    store: SpeechStore, indices: np.ndarray, partition: str | None = None
) -> list[Utterance]:
    """Return the utterances at `indices` that have a transcript.

    If `partition` is given and `indices` is not empty, at least one must have a transcript.
    """
    utterances = [utterance for utterance in store.get_utterances(indices) if utterance.phones]
    if partition and len(indices) and not utterances:
        raise SemibreveError(f"No {partition} clip has a transcript (the text column).")
    return utterances


class SpeechTask:
    def __init__(self, context: RunContext, streams: RandomStreams) -> None:
        self._teacher_paths: Mapping[str, Path] = {
            name: teacher.model_path for name, teacher in context.teachers.items()
        }
        self._streams = streams
        self._network_counter = count()

    def _build_seeded[Network: nn.Module](self, factory: Callable[[], Network]) -> Network:
        """Call `factory` with a forked RNG, so that every method's n-th network starts from the same weights."""
        with self._streams.fork_torch_rng("network", next(self._network_counter)):
            return factory()

    def teacher(self, name: str, *, frozen: bool = True) -> Recogniser:
        """Load and return a new copy of the trained recogniser that the method's `teachers` declares as `name`.

        With `frozen`, its parameters and batch-norm statistics never change. Otherwise it is trained with the method.
        """
        if name not in self._teacher_paths:
            raise make_unknown_name_error("teacher", name, self._teacher_paths)
        network = load_recogniser(self._teacher_paths[name])
        return network.freeze() if frozen else network
