"""J. Li, C. Xiong and S. C. H. Hoi, "CoMatch: semi-supervised learning with contrastive graph regularization",
ICCV 2021.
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


class CoMatch(Method):
    """Memory-smoothed pseudo-labels, and a contrastive loss that fits the embedding graph to the pseudo-label graph.

    The memory bank is smaller than the paper's, as the batches are.
    """

    title = "CoMatch"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong", "strong"]}

    def __init__(
        self,
        task: Task,
        *,
        threshold: Share = 0.7,
        graph_threshold: Share = 0.8,
        smoothing: Share = 0.1,
        temperature: Positive = 0.2,
        memory: Count = 256,
        weight: Weight = 1.0,
        graph_weight: Weight = 1.0,
        ramp: Share = 0.0,
    ) -> None:
        super().__init__(task)
        self.head = ProjectionHead(self.network.width)
        self.align = DistributionAlignment(task.class_shares)
        # Memory banks of embeddings and of their class probabilities.
        self.embeddings = Bank(memory, torch.zeros(self.head.width))
        self.guesses = Bank(memory, task.class_shares)
        self.threshold = threshold
        self.graph_threshold = graph_threshold
        self.smoothing = smoothing
        self.temperature = temperature
        self.weight = weight
        self.graph_weight = graph_weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, *strong_views = batch.unlabelled
        classifier = self.network.classifier
        features_labelled, features_strong_0, features_strong_1 = together(self.network.embed, labelled, *strong_views)
        with torch.no_grad():
            features_weak = self.network.embed(weak)
            probabilities = self.align(classifier(features_weak).softmax(1))
            embeddings_weak = self.head(features_weak)
            neighbour_weights = self.embeddings.affinities(embeddings_weak, self.temperature).softmax(1)
            pseudo_labels = probabilities.lerp(neighbour_weights @ self.guesses.rows, self.smoothing)
            mask = pseudo_labels.amax(1) >= self.threshold
            self.embeddings.push(torch.cat([embeddings_weak, self.head(features_labelled)]))
            self.guesses.push(torch.cat([probabilities, self.task.one_hot(batch.targets)]))
            graph = (pseudo_labels @ pseudo_labels.T).fill_diagonal_(1)
            graph = normalise(graph * (graph >= self.graph_threshold))
        pseudo_label_loss = self.task.pseudo_label_loss(classifier(features_strong_0), pseudo_labels, mask)
        similarities = self.head(features_strong_0) @ self.head(features_strong_1).T / self.temperature
        return {
            "supervised": self.task.supervised_loss(classifier(features_labelled), batch.targets),
            "pseudo_label": self.weight * ramp_up(progress, self.ramp) * pseudo_label_loss,
            "graph": self.graph_weight * functional.cross_entropy(similarities, graph),
        }
