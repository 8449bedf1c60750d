"""Correct words per minute and problem words."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from speech_helpers import RATE, make_speech_rows, synthesize_speech, train_speech_run, write_pairs

import semibreve
from helpers import run_semibreve, write_audio, write_manifest
from semibreve.data.pronunciation import PHONE_IDS, Lexicon
from semibreve.features.speech_store import Utterance
from semibreve.tracks.reading.prompt import Prompt
from semibreve.tracks.reading.scoring import ReadingScorer
from semibreve.tracks.reading.verdicts import ProblemWord, summarise_readings
from semibreve.tracks.reading.verification import DEFAULT_WORD_THRESHOLD, choose_word_threshold


def get_phone_ids(text):
    return [[PHONE_IDS[phone] for phone in word] for word in Lexicon().pronounce(text.split(), "")]


def make_log_probs(spoken_text):
    """One spike for each phone, 0.2 s apart, between two seconds of silence."""
    spikes = [frame for word in get_phone_ids(spoken_text) for phone in word for frame in (phone, 0, 0, 0, 0)]
    frames = np.array([0] * 25 + spikes + [0] * 25)
    return np.log(np.where(np.arange(40) == frames[:, None], 1 - 39e-5, 1e-5))


def verify_reading(prompt_text, spoken_text):
    return Prompt(prompt_text.split(), Lexicon()).compute_verdict(make_log_probs(spoken_text), 1, 0.001)


def test_a_summary_counts_misread_words_over_different_prompts():
    readings = [("see saw no may", "see say no may"), ("saw me may", "say knee may"), ("me saw no", "me saw no")]
    summary = summarise_readings(verify_reading(*reading) for reading in readings)
    assert (summary.reading_count, summary.attempted_word_count, summary.correct_word_count) == (3, 10, 7)
    assert summary.problem_words == [ProblemWord("saw", 2, 3), ProblemWord("me", 1, 2)]
    # 20 phones in three readings have 17 intervals, and each reading's last spike lasts one frame.
    assert summary.seconds == pytest.approx(17 * 0.2 + 3 * 0.04)
    assert summary.correct_words_per_minute == pytest.approx(60 * 7 / 3.52)


def test_words_after_the_reader_stopped_are_neither_misread_nor_timed():
    partial, whole = (verify_reading(prompt, "see saw") for prompt in ("see saw no may me", "see saw"))
    assert partial.is_misread
    assert summarise_readings([partial]) == summarise_readings([whole])
    assert summarise_readings([partial]).correct_word_count == 2


def test_silence_has_no_reading_rate():
    summary = summarise_readings([verify_reading("see saw", "")])
    assert (summary.attempted_word_count, summary.problem_words) == (0, [])
    assert math.isnan(summary.correct_words_per_minute)


def test_the_word_threshold_minimises_errors_or_has_a_default():
    scores = np.arange(1000) / 1000
    # Four in five of the lowest 100 scores are misread words, and one in four of the next 300.
    targets = np.where(scores < 0.1, np.arange(1000) % 5 > 0, (scores < 0.4) & (np.arange(1000) % 4 == 0))
    assert choose_word_threshold(scores, targets.astype(float)) == pytest.approx(0.1, abs=0.01)
    assert choose_word_threshold(scores, np.full(1000, math.nan)) == DEFAULT_WORD_THRESHOLD


def test_word_metrics_match_hand_computed_values():
    # The first speaker's error is found. The second has one that is missed, and two false alarms.
    rows = [("a", "see say no", [2, 2, 2, 0, 2, 2]), ("b", "me say no", [2, 2, 2, 2, 0.4, 2])]
    phones = get_phone_ids("see saw no")
    utterances = [
        Utterance(index, 0, speaker, 0, 0, False, 0, [], phones, ratings, True, None, False)
        for index, (speaker, _, ratings) in enumerate(rows)
    ]
    features = [torch.arange(320.0).unsqueeze(1)] * 2
    scorer = ReadingScorer(utterances, features, [make_log_probs(spoken_text) for _, spoken_text, _ in rows])
    metrics = scorer.compute_metrics(np.ones(2, bool), 1, 0.001)
    one_word_per_reading = 60 / 1.04
    assert [metrics[name] for name in ("word_f1", "wcpm_error", "wcpm_error_flag_none")] == pytest.approx(
        [2 * 1 / (3 + 2), one_word_per_reading / 2, one_word_per_reading]
    )
    assert scorer.compute_metrics(np.array([True, False]), 1, 0.001)["wcpm_error"] == 0


def test_predict_summarises_a_manifest_by_file_and_by_speaker():
    write_pairs(make_speech_rows(64))
    settings = {"gru_layers": 1, "width": 32, "steps": 200, "batch_size": 8, "learning_rate": 0.01, "augment": False}
    run = train_speech_run("ctc_align", **settings)
    thresholds = json.loads((run.directory / "result.json").read_text())["thresholds"]
    assert semibreve.load(run.directory).word_threshold == thresholds["word"] == DEFAULT_WORD_THRESHOLD
    readings = [("see may no", "see may no", "=ann"), ("me knee may", "me zork may", "=ann"), ("no me", "no me", "bo")]
    for index, (spoken_text, _, _) in enumerate(readings):
        write_audio(f"{index}.wav", synthesize_speech(spoken_text, 999), RATE)
    Path("words.txt").write_text("zork Z AO R K\n")
    rows = [[f"{index}.wav", prompt, speaker] for index, (_, prompt, speaker) in enumerate(readings)]
    write_manifest(rows, "path,text,speaker", "readings.csv")

    def predict_rows(unit):
        process = run_semibreve("predict", run.directory, "readings.csv", "--per", unit, "--lexicon", "words.txt")
        return list(csv.DictReader(process.stdout.splitlines()))

    assert [(row["correct_words"], row["problem_words"]) for row in predict_rows("file")] == [
        ("3", ""),
        ("2", "zork 1/1"),
        ("2", ""),
    ]
    first, second = predict_rows("speaker")
    assert [first[name] for name in ("speaker", "readings", "attempted_words", "correct_words")] == [
        "'=ann",
        "2",
        "6",
        "5",
    ]
    # A synthetic word lasts 0.25 s, and a reading is timed up to its last phone's onset.
    assert 240 < float(second["correct_words_per_minute"]) < 400
    assert "requires --prompt" in run_semibreve("predict", run.directory, "0.wav", status=1).stderr
