"""After H.-J. Chang, S. Yang and H. Lee, "DistilHuBERT: speech representation learning by layer-wise distillation of
hidden-unit BERT", ICASSP 2022.
"""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from semibreve import Count, Method, ReadingTask, SemibreveError, Utterances, Weight


class PretrainedTeacher(Method):
    """CTC plus feature distillation from a pretrained recogniser, which has learnt from speech outside the corpus.

    A linear head on the last GRU layer predicts the embeddings of the recipe's `teacher_encoder`. A streaming network
    predicts each one `delay` frames late, so that it has seen the sound that the embedding describes.
    """

    title = "Pretrained teacher"
    track = "reading"

    def __init__(
        self,
        task: ReadingTask,
        *,
        network: Literal["unigru", "bigru"] = "unigru",
        weight: Weight = 4.0,
        delay: Count = 3,
    ) -> None:
        super().__init__(task, network)
        if not task.embedding_width:
            raise SemibreveError("pretrained_teacher requires a teacher_encoder, such as wav2vec2-base-960h.")
        self.head = nn.Sequential(nn.LayerNorm(self.network.width), nn.Linear(self.network.width, task.embedding_width))
        self.weight = weight
        self.delay = delay if self.network.is_streaming else 0

    def loss(self, batch: Utterances, progress: Tensor) -> dict[str, Tensor]:
        *_, hidden, log_probs = self.network.iterate_activations(batch.features, batch.lengths)
        targets = functional.pad(batch.embeddings.mT, (self.delay, 0), "replicate").mT[:, : hidden.shape[1]]
        distances = 1 - functional.cosine_similarity(self.head(hidden), targets, dim=2)
        return {"ctc": self.task.supervised_loss(log_probs, batch), "teacher": self.weight * batch.mean(distances)}
