"""T. Chen, S. Kornblith, M. Norouzi and G. Hinton, "A simple framework for contrastive learning of visual
representations", ICML 2020.
"""

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Method, Positive, ProjectionHead, Task


def compute_nt_xent(embeddings: Tensor, temperature: float) -> Tensor:
    """The NT-Xent loss of unit vectors, shape `(2 * batch, dim)`. Rows `i` and `i + batch` are views of one clip."""
    indices = torch.arange(len(embeddings), device=embeddings.device)
    logits = (embeddings @ embeddings.T / temperature).masked_fill(indices.unsqueeze(1) == indices, -1e9)
    return functional.cross_entropy(logits, indices.roll(len(embeddings) // 2))


class SimCLR(Method):
    """Contrastive pretraining on the pool, scored by a linear probe that sends no gradient to the encoder."""

    title = "SimCLR (linear probe)"
    views = {"labelled": ["strong"], "unlabelled": ["strong", "strong"]}

    def __init__(self, task: Task, *, temperature: Positive = 0.2) -> None:
        super().__init__(task)
        self.head = ProjectionHead(self.network.width)
        self.temperature = temperature

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            features_labelled = self.network.embed(*batch.labelled)
        embeddings = self.head(self.network.embed(torch.cat(batch.unlabelled)))
        return {
            "contrastive": compute_nt_xent(embeddings, self.temperature),
            "probe": self.task.supervised_loss(self.network.classifier(features_labelled), batch.targets),
        }
