"""Upper bounds on the settings that size tensors, checked at planning so that a typo cannot exhaust memory."""

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError
from semibreve.tracks.registry import TRACKS

#: For every track. `memory` is the row count of a method's memory bank.
MAX_COMMON_SIZES = {"threads": 1024, "memory": 1 << 20}


def check_size_limits(track: str, settings: Settings) -> None:
    """Raise if one of `settings` exceeds its maximum in `track`."""
    for name, maximum in (MAX_COMMON_SIZES | dict(TRACKS[track].max_sizes)).items():
        value = settings.get(name)
        if isinstance(value, int | float) and value > maximum:
            raise SemibreveError(f"{name} must be at most {maximum:,}, not {value:,}.")
