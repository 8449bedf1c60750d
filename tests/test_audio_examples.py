"""Audio examples on a leaderboard that is built from published records alone."""

import shutil
import wave
from pathlib import Path

import numpy as np

from helpers import CHECKOUT
from semibreve.execution.audio_examples import save_audio_examples
from semibreve.inference.loading import load_model
from semibreve.leaderboard.site import write_site
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.records.example_models import read_example_models
from semibreve.tracks.speech.fixture import SpeechFixture


def test_a_published_model_makes_credited_clips_outside_results():
    shutil.copytree(CHECKOUT / "results/models", "results/models")
    shutil.copy(CHECKOUT / "results/noisy_speech-quick.jsonl", "results")
    published_files = set(Path("results").rglob("*"))
    (model,) = read_example_models()
    run = prepare_fixture_run(read_method("spectral"), {"steps": 1, "batch_size": 2}, SpeechFixture())
    save_audio_examples(run, load_model(model.directory)[0].graph, model.examples_path)
    with np.load(model.examples_path) as signals:
        noisy, enhanced, clean = (signals[f"1 {name}"].astype(float) for name in ("noisy", "enhanced", "clean"))
    assert np.std(enhanced - clean) < np.std(noisy - clean)
    write_site(scope="published")
    (page,) = Path("public/tables").glob("*.html")
    paths = list(Path("public/examples").glob("*.wav"))
    assert len(paths) == 9
    assert all(path.name in page.read_text() for path in paths)
    with wave.open(str(min(paths))) as file:
        assert file.getnframes() == len(noisy)
    for text in ("trained for 1,200 steps", "not the model of any row", "CC BY 4.0", "Piczak"):
        assert text in page.read_text()
    assert set(Path("results").rglob("*")) == published_files


def test_an_incomplete_model_directory_is_skipped_with_a_warning(caplog):
    shutil.copytree(CHECKOUT / "results/models", "results/models", ignore=shutil.ignore_patterns("*.npz"))
    Path("results/models/other").mkdir()
    Path("results/models/other/result.json").write_text("{")
    assert not read_example_models()
    assert "model.npz is missing" in caplog.text
    assert "results/models/other/result.json:1" in caplog.text
