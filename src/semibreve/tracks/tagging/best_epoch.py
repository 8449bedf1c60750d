"""The paper's evaluation protocol: the best epoch on the test fold. It is biased upwards, so no ranking uses it."""

import math
from collections.abc import Callable

import numpy as np

from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams

# The authors' code averages the accuracies of shuffled test batches of this size, and the last may be smaller.
TEST_BATCH_SIZE = 64


class BestEpochCallback:
    """Evaluates on the test fold after each epoch, and after the last step."""

    def __init__(
        self,
        total_steps: int,
        steps_per_epoch: float,
        compute_correct_mask: Callable[[Method], np.ndarray],
        streams: RandomStreams,
    ) -> None:
        """`compute_correct_mask` returns whether a model classifies each test clip correctly, shape `(clips,)`."""
        self.total_steps = total_steps
        self.steps_per_epoch = steps_per_epoch
        self.compute_correct_mask = compute_correct_mask
        self.streams = streams

    def _count_completed_epochs(self, step: int) -> int:
        return math.floor(step / self.steps_per_epoch + 1e-9)

    def should_evaluate(self, step: int) -> bool:
        return self._count_completed_epochs(step) > self._count_completed_epochs(step - 1) or step == self.total_steps

    def evaluate(self, method: Method, step: int) -> dict[str, float]:
        """Test accuracy, averaged `over_clips` and `over_batches`. `step` seeds the shuffle."""
        is_correct = self.streams.make_generator("test batches", step).permutation(self.compute_correct_mask(method))
        batches = np.split(is_correct, range(TEST_BATCH_SIZE, len(is_correct), TEST_BATCH_SIZE))
        return {
            "over_clips": float(is_correct.mean()),
            "over_batches": float(np.mean([batch.mean() for batch in batches])),
        }
