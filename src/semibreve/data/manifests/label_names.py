"""Normalisation and validation of class labels."""

import re
import unicodedata
from collections.abc import Iterable

from semibreve.core.errors import raise_if_errors

#: Missing-value markers of R, pandas and databases, and spreadsheet error codes.
MISSING_VALUE = re.compile(r"NA|N/A|n/a|<NA>|NaN|nan|NULL|#N/A|#NAME\?|#(REF|VALUE|NUM|NULL|DIV/0|SPILL)!")
TWO_CHARACTER_CODE = re.compile(r"[A-Z][A-Z\d]|0\d")


def parse_label(cell: str) -> str:
    """Normalise whitespace and Unicode, and remove the apostrophe that escapes a formula or a missing value."""
    label = " ".join(unicodedata.normalize("NFC", cell).split())
    return re.sub(rf"^'(?=[=+\-@]|(?:{MISSING_VALUE.pattern})$)", "", label)


def check_missing_values(cells: Iterable[tuple[str, str]]) -> None:
    """Raise if a label cell, given as `(location, text)`, could be either a missing value or a class name."""
    locations: dict[str, str] = {}
    for location, text in cells:
        locations.setdefault(text, location)
    # Among codes such as `EU` or `01`, `NA` is one more code.
    if any(TWO_CHARACTER_CODE.fullmatch(text) for text in locations if text != "NA"):
        locations.pop("NA", None)
    raise_if_errors(
        [f"{location}: {text!r}" for text, location in locations.items() if MISSING_VALUE.fullmatch(text)],
        "These labels could be missing values or class names. Leave an unlabelled clip's cell empty "
        '(in R, write with na = ""). For a class of this name, put an apostrophe before it (\'NA):',
    )
