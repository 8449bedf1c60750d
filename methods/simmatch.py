"""M. Zheng, S. You, L. Huang, F. Wang, C. Qian and C. Xu, "SimMatch: semi-supervised learning with similarity
matching", CVPR 2022.
"""

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import (
    Bank,
    Batch,
    Count,
    DistributionAlignment,
    Method,
    Positive,
    ProjectionHead,
    Share,
    Task,
    Weight,
    normalise,
    ramp_up,
    together,
)


class SimMatch(Method):
    """Consistency between two views in semantic and in instance similarity. Each target calibrates the other.

    The memory bank holds the latest labelled views, where the paper keeps an EMA for each labelled clip.
    """

    title = "SimMatch"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(
        self,
        task: Task,
        *,
        threshold: Share = 0.7,
        smoothing: Share = 0.1,
        temperature: Positive = 0.1,
        memory: Count = 256,
        weight: Weight = 1.0,
        instance_weight: Weight = 1.0,
        ramp: Share = 0.2,
    ) -> None:
        super().__init__(task)
        self.head = ProjectionHead(self.network.width)
        self.align = DistributionAlignment(task.class_shares)
        self.embeddings = Bank(memory, torch.zeros(self.head.width))
        self.labels = Bank(memory, task.class_shares)
        self.threshold = threshold
        self.smoothing = smoothing
        self.temperature = temperature
        self.weight = weight
        self.instance_weight = instance_weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        classifier = self.network.classifier
        features_labelled, features_strong = together(self.network.embed, labelled, strong)
        with torch.no_grad():
            self.embeddings.push(self.head(features_labelled))
            self.labels.push(self.task.one_hot(batch.targets))
            features_weak = self.network.embed(weak)
            semantic_probabilities = self.align(classifier(features_weak).softmax(1))
            instance_probabilities = self.embeddings.affinities(self.head(features_weak), self.temperature).softmax(1)
            instance_targets = normalise(instance_probabilities * (semantic_probabilities @ self.labels.rows.T))
            pseudo_labels = semantic_probabilities.lerp(instance_probabilities @ self.labels.rows, self.smoothing)
            mask = pseudo_labels.amax(1) >= self.threshold
        pseudo_label_loss = self.task.pseudo_label_loss(classifier(features_strong), pseudo_labels, mask)
        instance_logits = self.embeddings.affinities(self.head(features_strong), self.temperature)
        instance_loss = functional.cross_entropy(instance_logits, instance_targets)
        ramp_factor = ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(classifier(features_labelled), batch.targets),
            "pseudo_label": self.weight * ramp_factor * pseudo_label_loss,
            "instance": self.instance_weight * ramp_factor * instance_loss,
        }
