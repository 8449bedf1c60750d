"""Semibreve's own method. Its class balancing is a bounded form of the algorithm in M. Cuturi, "Sinkhorn distances:
lightspeed computation of optimal transport", NeurIPS 2013.
"""

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import (
    Bank,
    Batch,
    Count,
    Method,
    PoolPass,
    ProjectionHead,
    Share,
    Task,
    Weight,
    normalise,
    ramp_up,
    together,
)

NEIGHBOUR_COUNT = 8
# The nearest slots that are searched for `NEIGHBOUR_COUNT` distinct neighbours.
CANDIDATE_COUNT = 64
SINKHORN_ITERATIONS = 10
MAX_SLOTS = 4_096
TEMPERATURE = 0.15
MASKED_LOGIT = -1e4
# The contrastive loss weight decays linearly to this fraction of `contrast`.
FINAL_CONTRAST_FRACTION = 0.2
# The share of each class that passes the mask rises linearly from this fraction of `min_share`.
INITIAL_SHARE_FRACTION = 0.2
# Near-duplicates are closer than this fraction of the root-mean-square distance between the pool's signatures.
DUPLICATE_RADIUS = 0.15
# A shorter signature, such as a waveform's, cannot identify a recording.
MIN_SIGNATURE_SIZE = 16
DUPLICATE_SEARCH_ROWS = 2_048


def group_near_duplicates(signatures: Tensor) -> Tensor:
    """Map `signatures`, shape `(clips, size)`, to each clip's group: the index of the first clip that is close to it.

    Clips are ordered by their signature's mean and compared within adjacent chunks, so the cost is linear.
    """
    groups = torch.arange(len(signatures))
    if signatures.shape[1] < MIN_SIGNATURE_SIZE:
        return groups
    centred = signatures - signatures.mean(0)
    radius = DUPLICATE_RADIUS * (2 * centred.square().sum(1).mean()).sqrt()
    order = centred.mean(1).argsort(stable=True)
    for start in range(0, len(order), DUPLICATE_SEARCH_ROWS):
        rows = order[start : start + DUPLICATE_SEARCH_ROWS]
        columns = order[max(0, start - DUPLICATE_SEARCH_ROWS) : start + DUPLICATE_SEARCH_ROWS]
        is_close = (torch.cdist(centred[rows], centred[columns]) <= radius) | (rows.unsqueeze(1) == columns)
        groups[rows] = columns[is_close.byte().argmax(1)]
    return groups


def compute_contrastive_loss(logits: Tensor, targets: Tensor, is_duplicate: Tensor) -> Tensor:
    """Symmetric InfoNCE with soft `targets`, in which no near-duplicate is a negative. Shapes are `(batch, batch)`."""
    logits = logits.masked_fill(is_duplicate & (targets == 0), MASKED_LOGIT)
    return (functional.cross_entropy(logits, targets) + functional.cross_entropy(logits.T, targets.T)) / 2


class BalancedMatch(Method):
    """Pseudo-labels are smoothed over nearest neighbours and time, and balanced towards an estimated class prior.

    The estimate starts at the labelled class prior. No class is scaled by more than `1 + tilt`, and the estimate
    follows any imbalance that remains, at `adaptation` time constants per run. A pseudo-label is used if it passes a
    falling threshold, or is among the most confident of its class, whose share rises to `min_share`.
    A contrastive loss trains the embedding that defines the neighbours. The second strong view has up to `mixing` of
    another clip mixed in. A group of near-duplicate clips counts as one neighbour, and once in its class's share.
    """

    title = "Balanced Match"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong", "strong"]}
    #: The estimate of the pool's class prior, shape `(num_classes,)`.
    shares: Tensor
    #: By pool index: the label or -1, the group of near-duplicates, and 1 / the slots that the group can fill.
    pool_labels: Tensor
    groups: Tensor
    clip_weights: Tensor

    def __init__(
        self,
        task: Task,
        *,
        first_threshold: Share = 0.95,
        last_threshold: Share = 0.5,
        min_share: Share = 0.9,
        tilt: Weight = 2.0,
        adaptation: Weight = 4.0,
        smoothing: Share = 0.25,
        slots_per_class: Count = 400,
        mixing: Share = 0.5,
        weight: Weight = 1.0,
        contrast: Weight = 0.5,
        ramp: Share = 0.2,
    ) -> None:
        super().__init__(task)
        # In a large pool clips share slots, which keeps the memory bank recent and a step's cost constant.
        slot_count = min(task.pool_size, slots_per_class * task.classes, MAX_SLOTS)
        self.head = ProjectionHead(self.network.width)
        # Each slot holds a clip's pool index (-1 if empty), its embedding and its soft pseudo-label.
        self.owners = Bank(slot_count, torch.tensor(-1))
        self.embeddings = Bank(slot_count, torch.zeros(self.head.width))
        self.guesses = Bank(slot_count, task.class_shares)
        self.register_buffer("shares", task.class_shares.clone())
        self.register_buffer("pool_labels", task.pool_labels.clone())
        self.register_buffer("groups", torch.arange(task.pool_size))
        self.register_buffer("clip_weights", torch.ones(task.pool_size))
        self.first_threshold = first_threshold
        self.last_threshold = last_threshold
        self.min_share = min_share
        self.tilt = tilt
        self.prior_update_weight = min(1, adaptation / max(1, task.steps))
        self.smoothing = smoothing
        self.mixing = mixing
        self.weight = weight
        self.contrast = contrast
        self.ramp = ramp

    def predict_pool(self, inputs: Tensor) -> Tensor:
        """A signature of each clip: the mean and the maximum of each band."""
        return torch.cat([inputs.mean(1), inputs.amax(1)], dim=1)

    def before_round(self, pool: PoolPass, progress: Tensor) -> None:
        groups = group_near_duplicates(pool.outputs[: self.task.pool_size].cpu())
        stored_fraction = len(self.owners.rows) / self.task.pool_size
        self.groups.copy_(groups)
        self.clip_weights.copy_(1 / (1 + (groups.bincount()[groups] - 1) * stored_fraction))

    def average_neighbours(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        """The mean pseudo-label, shape `(batch, num_classes)`, of the slots nearest to `embeddings`, except `slots`."""
        similarities = self.embeddings.affinities(embeddings, 1).scatter(1, slots.unsqueeze(1), 10 * MASKED_LOGIT)
        candidates = similarities.topk(min(CANDIDATE_COUNT, max(1, similarities.shape[1] - 1))).indices
        weights = self.clip_weights[self.owners.rows[candidates]].where(self.owners.written[candidates], 1)
        # An exclusive cumulative sum. `cumsum` of floats is not deterministic on CUDA.
        nearer_weights = weights @ weights.new_ones(weights.shape[1], weights.shape[1]).triu(1)
        weights = normalise(weights.minimum((NEIGHBOUR_COUNT - nearer_weights).relu()))
        return (weights.unsqueeze(2) * self.guesses.rows[candidates]).sum(1)

    def update_memory_bank(self, probabilities: Tensor, embeddings: Tensor, pool_index: Tensor) -> Tensor:
        """Smooth `probabilities`, shape `(batch, num_classes)`, store the result and return it.

        Each row is interpolated with the mean of its nearest neighbours by `embeddings`, shape `(batch, head.width)`.
        It is then averaged with the stored row, if the slot still holds the clip at `pool_index`, shape `(batch,)`.
        The row of a labelled clip is its label.
        """
        memory = self.guesses.rows
        slots = pool_index % len(memory)
        smoothed = probabilities.lerp(self.average_neighbours(embeddings, slots), self.smoothing)
        smoothed = smoothed.lerp(memory[slots], (self.owners.rows[slots] == pool_index).unsqueeze(1) / 2)
        labels = self.pool_labels[pool_index]
        smoothed = smoothed.where(labels.unsqueeze(1) < 0, self.task.one_hot(labels.clamp(min=0)))
        for bank, rows in [(self.guesses, smoothed), (self.embeddings, embeddings), (self.owners, pool_index)]:
            bank.write(slots, rows)
        return smoothed

    def compute_class_scales(self) -> Tensor:
        """Sinkhorn-Knopp: the factors, shape `(num_classes,)`, that fit the squared memory bank to `shares`.

        Each factor is clamped to `[1 / (1 + tilt), 1 + tilt]`.
        """
        sharpened = self.guesses.rows.square()
        max_scale = 1 + self.tilt
        scales = torch.ones_like(self.shares)
        for _ in range(SINKHORN_ITERATIONS):
            class_totals = (sharpened @ scales).reciprocal() @ sharpened
            scales = (self.shares * len(sharpened) / class_totals.clamp(min=1e-30)).clamp(1 / max_scale, max_scale)
        return scales

    def select_pseudo_labels(self, smoothed: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        """Balance `smoothed`, shape `(batch, num_classes)`, update `shares`, and return the pseudo-labels and mask."""
        scales = self.compute_class_scales()
        balanced_memory = normalise(self.guesses.rows.square() * scales)
        self.shares.lerp_(balanced_memory.mean(0), self.prior_update_weight)
        confidence, pseudo_labels = normalise(smoothed.square() * scales).max(1)
        stored_confidence, stored_labels = balanced_memory.max(1)
        slot_weights = self.clip_weights[self.owners.rows] * self.owners.written
        class_weights = (stored_labels == pseudo_labels.unsqueeze(1)) * slot_weights
        higher_weight = (class_weights * (stored_confidence > confidence.unsqueeze(1))).sum(1)
        share = self.min_share * (INITIAL_SHARE_FRACTION + (1 - INITIAL_SHARE_FRACTION) * progress)
        threshold = self.first_threshold + (self.last_threshold - self.first_threshold) * progress
        return pseudo_labels, (confidence >= threshold) | (higher_weight < share * class_weights.sum(1))

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        classifier = self.network.classifier
        weak, strong, second_strong = batch.unlabelled
        # Mixup with the previous clip of the batch, as a matrix. The order is random, so the weights need not be.
        identity = torch.eye(len(weak), device=weak.device)
        partner_weights = self.mixing * (torch.arange(len(weak), device=weak.device).unsqueeze(1) + 0.5) / len(weak)
        mixture = identity.lerp(identity.roll(1, 0), partner_weights)
        mixed = second_strong.lerp(second_strong.roll(1, 0), partner_weights.unsqueeze(2))
        features_labelled, features_weak, features_strong, features_mixed = together(
            self.network.embed, *batch.labelled, weak, strong, mixed
        )
        embeddings_weak = self.head(features_weak)
        with torch.no_grad():
            smoothed = self.update_memory_bank(classifier(features_weak).softmax(1), embeddings_weak, batch.pool_index)
            pseudo_labels, mask = self.select_pseudo_labels(smoothed, progress)
            mixed_targets = mixture @ (self.task.one_hot(pseudo_labels) * mask.unsqueeze(1))
        pseudo_label_losses = [
            self.task.pseudo_label_loss(classifier(features_strong), pseudo_labels, mask),
            functional.cross_entropy(classifier(features_mixed), mixed_targets),
        ]
        # A strong view's positives are the weak views of the clips that it contains.
        groups = self.groups[batch.pool_index]
        is_duplicate = groups.unsqueeze(1) == groups
        contrastive_losses = [
            compute_contrastive_loss(self.head(features) @ embeddings_weak.T / TEMPERATURE, targets, is_duplicate)
            for features, targets in [(features_strong, identity), (features_mixed, mixture)]
        ]
        contrastive_weight = self.contrast * (1 - (1 - FINAL_CONTRAST_FRACTION) * progress)
        return {
            "supervised": self.task.supervised_loss(classifier(features_labelled), batch.targets),
            "pseudo_label": self.weight * ramp_up(progress, self.ramp) * torch.stack(pseudo_label_losses).mean(),
            "contrastive": contrastive_weight * torch.stack(contrastive_losses).mean(),
        }
