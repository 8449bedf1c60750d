"""`suggest` on a dataset in which every clip has a label."""

from pathlib import Path

import pytest

import semibreve as api
from helpers import make_tone_rows, write_manifest
from semibreve.data.manifests.reader import read_manifest
from semibreve.data.manifests.writers import write_csv
from semibreve.inference.active_learning import suggest_clips
from semibreve.inspection.run_data import plan_control_run


@pytest.mark.parametrize("clip_seconds", [0.25, 0.125])
def test_every_label_is_kept(tones, clip_seconds):
    manifest = write_manifest(make_tone_rows())
    record = api.train(manifest, "supervised", labels="20%", steps=2, clip_seconds=clip_seconds)
    model = api.load(record["path"])
    rows, suggestion_count = suggest_clips(model, plan_control_run(model), 4, Path())
    write_csv(Path("next.csv"), [rows])

    def read_rows(name):
        return sorted((clip.path, clip.label, clip.fold, clip.end) for clip in read_manifest(Path(name)))

    assert read_rows("next.csv") == read_rows(manifest)
    assert sum(bool(row[rows[0].index("guess")]) for row in rows[1:]) == suggestion_count > 0
