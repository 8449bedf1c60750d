"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from typing import Literal

from methods.teacher_student import TeacherStudent
from semibreve import ReadingTask, Weight


class ReversedTeacherStudent(TeacherStudent):
    """Two-stage distillation: a UniGRU's spike timing is distilled into a BiGRU, which then teaches a new network.

    `teacher_alignment` is the weight of the alignment loss in the BiGRU's training, which makes its spikes earlier.
    """

    title = "Reversed teacher-student"
    teachers = {
        "teacher": {
            "method": "teacher_student",
            "network": "bigru",
            "teacher_network": "unigru",
            "alignment": "{teacher_alignment}",
        }
    }

    def __init__(
        self,
        task: ReadingTask,
        *,
        network: Literal["unigru", "bigru"] = "unigru",
        weight: Weight = 2.0,
        teacher_alignment: Weight = 0.0,
    ) -> None:
        super().__init__(task, network=network, weight=weight)
