"""The published enhancement models in `results/models/`, which make the audio examples of a public leaderboard."""

import logging
from dataclasses import dataclass
from pathlib import Path

from semibreve.core.fs import hash_file
from semibreve.core.paths import CACHE, EXAMPLE_MODELS, MODEL, RESULT
from semibreve.records.io import Records
from semibreve.records.schema import Record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExampleModel:
    #: Holds the `model.npz` and `result.json` of a run.
    directory: Path
    record: Record

    @property
    def examples_path(self) -> Path:
        """Audio stays in the cache, so that it is never committed. Another model has another path."""
        return CACHE / "examples" / f"{self.record.key}-{hash_file(self.directory / MODEL)[:16]}.npz"


def read_example_models() -> list[ExampleModel]:
    """Return the models of shareable corpora. An invalid directory is logged and skipped."""
    models = []
    for path in sorted(EXAMPLE_MODELS.glob(f"*/{RESULT}")):
        records = Records()
        if not (record := records.add(path.read_bytes(), str(path))):
            log.warning("No audio examples from %s", records.problems[0])
        elif not (path.parent / MODEL).is_file():
            log.warning("No audio examples from %s: %s is missing.", path.parent, MODEL)
        elif record.data.shareable and record.track_spec.leaderboard.has_audio_examples:
            models.append(ExampleModel(path.parent, record))
    return models
