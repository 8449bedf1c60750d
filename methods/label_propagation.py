"""A. Iscen, G. Tolias, Y. Avrithis and O. Chum, "Label propagation for deep semi-supervised learning", CVPR 2019."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Count, Method, PoolPass, Positive, Share, Task, Weight, entropy, normalise, together

CONJUGATE_GRADIENT_ITERATIONS = 20
SIMILARITY_CHUNK_ROWS = 1024


def build_graph(embeddings: Tensor, neighbour_count: int, exponent: float) -> Tensor:
    """The sparse normalised adjacency `D^-1/2 (A + A^T) D^-1/2` of the cosine k-nearest-neighbour graph.

    It is on the CPU, where sparse products are deterministic.
    """
    embeddings = functional.normalize(embeddings, dim=1)
    node_count = len(embeddings)
    neighbour_count = min(neighbour_count, node_count - 1)
    chunks = []
    for start in range(0, node_count, SIMILARITY_CHUNK_ROWS):
        similarities = embeddings[start : start + SIMILARITY_CHUNK_ROWS] @ embeddings.T
        similarities.diagonal(start).fill_(-math.inf)
        chunks.append(similarities.topk(neighbour_count))
    values, columns = (torch.cat(parts).flatten().cpu() for parts in zip(*chunks, strict=True))
    edges = torch.stack([torch.arange(node_count).repeat_interleave(neighbour_count), columns])
    edges = torch.cat([edges, edges.flip(0)], 1)
    weights = values.double().clamp(min=0).pow(exponent).repeat(2)
    scales = edges[0].bincount(weights, node_count).clamp(min=1e-30).rsqrt()
    return torch.sparse_coo_tensor(edges, weights * scales[edges].prod(0), check_invariants=True).coalesce()


def diffuse_labels(graph: Tensor, seeds: Tensor, alpha: float) -> Tensor:
    """Solve `(I - alpha graph) scores = seeds`, shape `(nodes, num_classes)`, by conjugate gradients."""
    scores = torch.zeros_like(seeds)
    residual = direction = seeds
    for _ in range(CONJUGATE_GRADIENT_ITERATIONS):
        product = direction - alpha * (graph @ direction)
        squared_norm = residual.square().sum(0)
        step = squared_norm / (direction * product).sum(0).clamp(min=1e-300)
        scores += step * direction
        residual = residual - step * product
        direction = residual + residual.square().sum(0) / squared_norm.clamp(min=1e-300) * direction
    return scores


class LabelPropagation(Method):
    """Labels diffuse over the pool's nearest-neighbour graph, and each pseudo-label is weighted by its certainty.

    The graph is rebuilt `rounds` times in a run. Pseudo-labels are used once `progress` reaches `start`.
    """

    title = "Label propagation"
    views = {"labelled": ["strong"], "unlabelled": ["strong"]}

    pseudo_labels: Tensor
    weights: Tensor

    def __init__(
        self,
        task: Task,
        *,
        neighbours: Count = 10,
        alpha: Share = 0.99,
        exponent: Positive = 3.0,
        rounds: Count = 20,
        start: Share = 0.3,
        weight: Weight = 1.0,
    ) -> None:
        super().__init__(task)
        self.round_steps = math.ceil(task.steps / rounds)
        self.register_buffer("pseudo_labels", torch.zeros(task.pool_size, dtype=torch.long))
        self.register_buffer("weights", torch.zeros(task.pool_size))
        self.neighbours = neighbours
        self.alpha = alpha
        self.exponent = exponent
        self.start = start
        self.weight = weight

    def predict_pool(self, inputs: Tensor) -> Tensor:
        embeddings: Tensor = self.network.embed(inputs)
        return embeddings

    def before_round(self, pool: PoolPass, progress: Tensor) -> None:
        if progress < self.start:
            return
        labels = pool.labels.cpu()
        is_labelled = labels >= 0
        # Every class injects the same total mass.
        seeds = normalise((labels == torch.arange(self.task.classes).unsqueeze(1)).double()).T
        graph = build_graph(pool.outputs, self.neighbours, self.exponent)
        # The floor makes a node that no label reaches uniform, so that its weight is 0.
        probabilities = normalise(diffuse_labels(graph, seeds, self.alpha).clamp(min=1e-20))
        certainty = (1 - entropy(probabilities) / math.log(self.task.classes)).clamp(min=0)
        certainty = (certainty / certainty.max().clamp(min=1e-12)).masked_fill(is_labelled, 1)
        pseudo_labels = labels.where(is_labelled, probabilities.argmax(1))
        class_weights = len(labels) / self.task.classes / pseudo_labels.bincount()[pseudo_labels]
        self.pseudo_labels.copy_(pseudo_labels[: self.task.pool_size])
        self.weights.copy_((certainty * class_weights)[: self.task.pool_size])
        self.log("certainty", certainty.mean().item())

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        logits_labelled, logits_strong = together(self.network, *batch.labelled, *batch.unlabelled)
        pseudo_labels, weights = self.pseudo_labels[batch.pool_index], self.weights[batch.pool_index]
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "pseudo_label": self.weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, weights),
        }
