"""T. Chen, S. Kornblith, M. Norouzi and G. Hinton, "A simple framework for contrastive learning of visual
representations", ICML 2020.
"""

from semibreve import Positive, Task, Weight

from .supervised import Supervised


class SimCLRFinetune(Supervised):
    """Supervised fine-tuning of the encoder of a `simclr` run, with a new classifier.

    The encoder trains at `encoder_rate` times the learning rate. `temperature` is that of the pretraining.
    """

    title = "SimCLR, fine-tuned"
    teachers = {"pretrained": {"method": "simclr", "temperature": "{temperature}"}}

    def __init__(self, task: Task, *, temperature: Positive = 0.2, encoder_rate: Weight = 1.0) -> None:
        super().__init__(task)
        self.network.encoder = task.teacher("pretrained", frozen=False).encoder
        self.encoder_rate = encoder_rate

    def get_parameter_groups(self) -> list[dict[str, object]]:
        return [{"params": self.network.encoder.parameters(), "learning_rate_scale": self.encoder_rate}]
