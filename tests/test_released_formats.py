"""Records and models written by commit 8e7191f. Never regenerate these fixtures: users hold files like them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from speech_helpers import RATE, synthesize_speech

import semibreve
from helpers import CHECKOUT, PITCHES, make_tone

FIXTURES = CHECKOUT / "tests" / "fixtures" / "released"
EXPECTED = json.loads((FIXTURES / "predictions.json").read_bytes())
PROMPT = "see no may"


@pytest.mark.parametrize("track", ["tagging", "enhancement", "reading", "detection"])
def test_released_record_loads_with_its_metrics(track):
    record = json.loads((FIXTURES / track / "result.json").read_bytes())
    shutil.copytree(FIXTURES / track, Path(record["path"]))
    results = semibreve.load_results()
    assert set(zip(results["track"], results["method"], strict=True)) == {(track, record["method"])}
    assert record["metrics"].items() <= dict(zip(results["metric"], results["value"], strict=True)).items()


def test_released_tagging_model_gives_the_same_predictions():
    predictions = semibreve.load(FIXTURES / "tagging").predict(
        [make_tone(pitch, 0) for pitch in PITCHES.values()], 8000
    )
    assert predictions["label"].tolist() == EXPECTED["tagging"]["label"]
    assert predictions["confidence"].tolist() == pytest.approx(EXPECTED["tagging"]["confidence"], abs=1e-3)


def test_released_enhancement_model_gives_the_same_samples():
    clean = synthesize_speech(PROMPT)
    noisy = clean + np.random.default_rng(1).normal(0, 0.02, len(clean))
    enhanced = semibreve.load(FIXTURES / "enhancement").predict(noisy, RATE)
    assert enhanced[::200].tolist() == pytest.approx(EXPECTED["enhancement"], abs=1e-5)


def test_released_reading_model_gives_the_same_verdict():
    verdict = semibreve.load(FIXTURES / "reading").predict(synthesize_speech(PROMPT), RATE, prompt=PROMPT)
    assert verdict.is_misread == EXPECTED["reading"]["is_misread"]
    for word, expected in zip(verdict.words, EXPECTED["reading"]["words"], strict=True):
        assert [word.word, word.start, word.end, word.score] == pytest.approx(expected, abs=1e-3)
