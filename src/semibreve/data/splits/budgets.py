"""The parameters of a split: a label budget, such as `10%` or `4/class`, and the recipe's settings."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from semibreve.core.config import Positive, Share
from semibreve.core.errors import SemibreveError

NUMBER_PATTERN = r"(\d{1,7}(?:[.,]\d{1,7})?|\.\d{1,7})"


@dataclass(frozen=True, order=True)
class Budget:
    """A label budget: a percentage of each class, or a count per class. Counts sort before percentages."""

    is_percentage: bool
    amount: Decimal

    @classmethod
    @cache
    def parse(cls, raw_value: str) -> Budget:
        """Parse `10%` or `4/class`. For any other `raw_value`, raise an error that suggests a valid budget."""
        text = raw_value.strip().lower()
        number_match = re.search(NUMBER_PATTERN, text)
        amount = Decimal(number_match[1].replace(",", ".")) if number_match else Decimal(100 if text == "all" else 10)
        if re.fullmatch(rf"{NUMBER_PATTERN}\s*%", text) and 0 < amount <= 100:
            return cls(True, amount)
        if re.fullmatch(r"\d{1,7}\s*/\s*class", text) and amount:
            return cls(False, amount)
        if "/" in text or "cl" in text:
            suggestion = cls(False, Decimal(max(1, round(amount))))
        else:
            is_fraction = amount <= 1 and "%" not in text
            suggestion = cls(True, min(amount * 100 if is_fraction else amount, Decimal(100)) or Decimal(1))
        raise SemibreveError(
            f"Labels must be a percentage above 0 and up to 100, or a count such as 4/class, not {raw_value!r}. "
            f"Did you mean '{suggestion}'?"
        )

    def __str__(self) -> str:
        return f"{self.amount.normalize():f}{'%' if self.is_percentage else '/class'}"

    @property
    def slug(self) -> str:
        return str(self).replace("%", "pct").replace("/", "per")

    def count_labelled(self, clip_count: int) -> int:
        """Return how many of a class's `clip_count` training clips keep their label, clamped to [1, `clip_count`]."""
        count = math.floor(self.amount * clip_count / 100 + Decimal("0.5")) if self.is_percentage else int(self.amount)
        return min(max(count, 1), clip_count)


ALL_LABELS = Budget(True, Decimal(100))


@dataclass(frozen=True)
class SplitSettings:
    """The recipe's settings that a split depends on, besides the label budget."""

    #: The fraction of each class that is held out for model selection, if the dataset has no validation split.
    validation: Share
    #: The imbalance ratio of the unlabelled pool: the first class's retained fraction over the last class's.
    pool_skew: Positive
    #: The fraction of classes that are out of distribution. Their training clips stay in the unlabelled pool.
    outside_classes: Share

    def __post_init__(self) -> None:
        if self.pool_skew < 1:
            raise SemibreveError(f"pool_skew must be at least 1, not {self.pool_skew:g}.")
        if self.validation > 0.5:
            raise SemibreveError(f"validation must be at most 0.5, not {self.validation:g}.")
