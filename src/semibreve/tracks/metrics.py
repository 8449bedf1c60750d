"""What a metric is called, how it is displayed and which direction is better."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricSpec:
    name: str
    title: str
    #: With "%", a value is stored from 0 to 1.
    unit: str = "%"
    digits: int = 1
    higher_is_better: bool = True
    #: It is shown for scale, and methods do not compete on it.
    is_reference: bool = False
    #: Every scored record must have it.
    is_required: bool = False
    #: The minimum and maximum of a valid record.
    value_range: tuple[float, float] | None = None

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def scale(self) -> int:
        return 100 if self.unit == "%" else 1

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title

    @property
    def inline_title(self) -> str:
        """The title within a sentence. One with another capital, such as an abbreviation, keeps its case."""
        return self.title.lower() if self.title[1:].islower() and self.title[0].isupper() else self.title

    def format_with_unit(self, value: float) -> str:
        return f"{self.format_value(value)} {self.unit}".replace(" %", "%").rstrip()

    def format_value(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        # Small test sets give exact halves, which must all round the same way.
        return f"{self.scale * value * (1 + 1e-12):{sign}z.{self.digits}f}".replace("-", "\N{MINUS SIGN}")


# The metrics that several tracks report.
ACCURACY = MetricSpec("accuracy", "Accuracy")
PHONE_ERROR_RATE = MetricSpec("per", "PER", higher_is_better=False)
#: Of a yes-or-no decision.
BINARY_METRICS = (
    MetricSpec("f1", "F1"),
    MetricSpec("precision", "Precision"),
    MetricSpec("recall", "Recall"),
    MetricSpec("auc", "AUC"),
    MetricSpec("f1_flag_all", "F1 flagging all", is_reference=True),
)
