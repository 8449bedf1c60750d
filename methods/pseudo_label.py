"""D.-H. Lee, "Pseudo-label: the simple and efficient semi-supervised learning method for deep neural networks",
ICML Workshop on Challenges in Representation Learning, 2013.
"""

import torch
from torch import Tensor

from semibreve import Batch, Method, Share, Task, Weight, ramp_up, together


class PseudoLabel(Method):
    """Self-training: a confident prediction on a weak view becomes the pseudo-label for the same view.

    The paper uses every clip, which is `threshold=0`. The supervised loss is the mean over both views, so that
    labels constrain the predictions on weak views too.
    """

    title = "Pseudo-Label"
    views = {"labelled": ["weak", "strong"], "unlabelled": ["weak"]}

    def __init__(self, task: Task, *, threshold: Share = 0.7, weight: Weight = 1.0, ramp: Share = 0.5) -> None:
        super().__init__(task)
        self.threshold = threshold
        self.weight = weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        logits_labelled, logits_unlabelled = together(self.network, torch.cat(batch.labelled), *batch.unlabelled)
        confidence, pseudo_labels = logits_unlabelled.detach().softmax(1).max(1)
        mask = confidence >= self.threshold
        pseudo_label_loss = self.task.pseudo_label_loss(logits_unlabelled, pseudo_labels, mask)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, torch.cat([batch.targets, batch.targets])),
            "pseudo_label": self.weight * ramp_up(progress, self.ramp) * pseudo_label_loss,
        }
