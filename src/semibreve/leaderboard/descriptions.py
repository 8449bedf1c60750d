"""Prose about tracks and corpora that records do not hold, from `site/descriptions.yaml`."""

from dataclasses import dataclass
from functools import cache

import msgspec

from semibreve.core.paths import BUNDLED


@dataclass(frozen=True)
class Descriptions:
    #: What each track measures, by name.
    tracks: dict[str, str]
    #: What each bundled recipe trains, by track and name.
    recipes: dict[str, dict[str, str]]
    #: A warning for each corpus that shares clips with a development corpus, by name.
    overlaps: dict[str, str]


@cache
def load_descriptions() -> Descriptions:
    return msgspec.yaml.decode((BUNDLED / "site" / "descriptions.yaml").read_bytes(), type=Descriptions)
