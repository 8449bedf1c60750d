"""A tagging method's only inputs: a task and batches. Neither holds a reference to hidden labels or test clips."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

from semibreve.core.errors import make_unknown_name_error
from semibreve.features.store import UNLABELLED
from semibreve.ssl.functional import compute_masked_binary_cross_entropy, entropy
from semibreve.tracks.tagging.networks import Network, NetworkConfig
from semibreve.tracks.tagging.teachers import TrainedNetwork
from semibreve.training.rng import RandomStreams


@dataclass(frozen=True)
class Batch:
    """The data of one training step. Views are in decibels, shape `(batch, time, n_mels)`, in the order of `views`."""

    labelled: tuple[Tensor, ...]
    #: Class indices, shape `(batch,)`. On multi-label data: floats of shape `(batch, num_classes)`, which are 1
    #: (present), 0 (absent) or -1 (unknown).
    labels: Tensor
    #: The targets of the labelled views: `labels`, or with mixup soft labels of shape `(batch, num_classes)`.
    targets: Tensor
    unlabelled: tuple[Tensor, ...] = ()
    #: Each unlabelled clip's index in [0, `task.pool_size`), shape `(unlabelled batch,)`.
    pool_index: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))


class Task:
    """A tagging method's network factory, loss functions and dataset statistics."""

    is_multi_label = False

    def __init__(
        self,
        blueprint: NetworkConfig,
        streams: RandomStreams,
        class_shares: Tensor,
        pool_size: int,
        label_smoothing: float,
        *,
        steps: int = 1,
        pool_labels: Tensor | None = None,
        teachers: Mapping[str, TrainedNetwork] | None = None,
    ) -> None:
        #: The number of classes (`num_classes`).
        self.classes = blueprint.classes
        #: The class prior of the labelled clips, shape `(num_classes,)`.
        self.class_shares = class_shares
        #: The number of windows that unlabelled batches are sampled from.
        self.pool_size = pool_size
        #: The class index of each pool entry that is labelled, and -1 for every other, shape `(pool_size,)`.
        self.pool_labels = torch.full((pool_size,), UNLABELLED) if pool_labels is None else pool_labels
        #: The number of optimizer steps in the run.
        self.steps = steps
        self._teachers = teachers or {}
        self._network_config = blueprint
        self._streams = streams
        self._label_smoothing = label_smoothing
        self._network_counter = count()
        #: The pseudo-labels and mask from the last `note_guesses`. The diagnostics callback clears them each step.
        self.guesses: tuple[Tensor, Tensor | None] | None = None

    def network(self) -> Network:
        """Build the recipe's network. Its initial weights depend only on the fold, the seed and the call count."""
        with self._streams.fork_torch_rng("network", next(self._network_counter)):
            return Network(self._network_config)

    def teacher(self, name: str, *, frozen: bool = True) -> Network:
        """Return a new copy of the final `self.network` of the run that the method's `teachers` declares as `name`.

        With `frozen`, its parameters and batch-norm statistics never change. Otherwise it is trained with the method.
        """
        if name not in self._teachers:
            raise make_unknown_name_error("teacher", name, self._teachers)
        with self._streams.fork_torch_rng("teacher"):
            network = self._teachers[name].build_network()
        return network.requires_grad_(False).eval() if frozen else network

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Map `logits`, shape `(batch, num_classes)`, to probabilities of the same shape."""
        return logits.softmax(1)

    def make_pseudo_labels(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return hard pseudo-labels for `probabilities`, and their confidence. Both have shape `(batch,)`."""
        confidence, pseudo_labels = probabilities.max(1)
        return pseudo_labels, confidence

    def compute_entropy(self, probabilities: Tensor) -> Tensor:
        """Entropy in nats, from shape `(batch, num_classes)` to `(batch,)`."""
        return entropy(probabilities)

    def compute_cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """As `supervised_loss`, without label smoothing. `targets` may be another network's probabilities."""
        return functional.cross_entropy(logits, targets)

    def supervised_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy of `logits`, shape `(batch, num_classes)`, with the recipe's label smoothing.

        `targets` are class indices, shape `(batch,)`, or probabilities, shape `(batch, num_classes)`.
        """
        return functional.cross_entropy(logits, targets, label_smoothing=self._label_smoothing)

    def pseudo_label_loss(self, logits: Tensor, guesses: Tensor, weights: Tensor) -> Tensor:
        """Masked cross-entropy of `logits`, shape `(batch, num_classes)`, averaged over all clips, masked or not.

        `guesses` are the pseudo-labels: hard, shape `(batch,)`, or soft, shape `(batch, num_classes)`. `weights` is
        the mask, boolean or float, shape `(batch,)`. Both are also passed to `note_guesses`.
        """
        self.note_guesses(guesses, weights)
        return (functional.cross_entropy(logits, guesses, reduction="none") * weights).mean()

    def note_guesses(self, guesses: Tensor, weights: Tensor | None = None) -> None:
        """Log the pseudo-labels (`guesses`) and mask (`weights`) of the unlabelled batch, for the diagnostics.

        `guesses` are class indices, shape `(batch,)`, or probabilities or logits, shape `(batch, num_classes)`.
        `weights` has shape `(batch,)`, and defaults to ones. On multi-label data, `guesses` must not be logits, and
        `weights` may have their shape.
        """
        self.guesses = guesses.detach(), None if weights is None else weights.detach()

    def one_hot(self, labels: Tensor) -> Tensor:
        """Encode class indices, shape `(batch,)`, as floats, `(batch, num_classes)`. Soft labels pass through."""
        return labels if labels.ndim > 1 else functional.one_hot(labels, self.classes).float()


class MultiLabelTask(Task):
    """Each class is a binary decision. Labels, pseudo-labels and their confidence have shape `(batch, num_classes)`.

    Losses are means over clips and classes. `class_shares` is the fraction of labelled windows that have each class.
    """

    is_multi_label = True

    def network(self) -> Network:
        """Most classes are absent from a window, so the initial probabilities are about `1 / (num_classes + 1)`."""
        network = super().network()
        torch.nn.init.constant_(network.classifier.bias, -math.log(self.classes))
        return network

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def make_pseudo_labels(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        return (probabilities >= 0.5).float(), probabilities.maximum(1 - probabilities)

    def compute_entropy(self, probabilities: Tensor) -> Tensor:
        return entropy(torch.stack([probabilities, 1 - probabilities], -1)).mean(1)

    def compute_cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean binary cross-entropy over the known `targets`."""
        return compute_masked_binary_cross_entropy(logits, targets).sum() / (targets >= 0).sum().clamp(min=1)

    def supervised_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Label smoothing gives an absent class the target that it has in a single-label task."""
        smoothed = targets * (1 - self._label_smoothing) + self._label_smoothing / max(self.classes, 2)
        return self.compute_cross_entropy(logits, smoothed.where(targets >= 0, targets))

    def pseudo_label_loss(self, logits: Tensor, guesses: Tensor, weights: Tensor) -> Tensor:
        """`weights` has shape `(batch, num_classes)` or `(batch,)`."""
        self.note_guesses(guesses, weights)
        return (compute_masked_binary_cross_entropy(logits, guesses) * weights.reshape(len(logits), -1)).mean()

    def one_hot(self, labels: Tensor) -> Tensor:
        """Multi-label targets need no encoding."""
        return labels.float()
