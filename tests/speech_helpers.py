from pathlib import Path

import numpy as np

from helpers import write_audio, write_manifest
from semibreve import pipeline
from semibreve.data.pronunciation import PHONE_IDS, Lexicon
from semibreve.planning.method_spec import read_method
from semibreve.planning.resolution import plan_run

RATE = 16_000
WORDS = ["see", "no", "may", "saw", "knee", "mow", "say", "me"]
BRIEF = {"steps": 2, "batch_size": 2, "threads": 1}


def synthesize_speech(text, seed=0):
    """Return a waveform in which each phone is two sinusoids at a phone-specific frequency, plus noise."""
    generator = np.random.default_rng(seed)
    time = np.arange(RATE // 8) / RATE
    phones = [PHONE_IDS[phone] for word in Lexicon().pronounce(text.split(), "") for phone in word]
    phases = [2 * np.pi * (150 + 45 * phone) * generator.uniform(0.99, 1.01) * time for phone in phones]
    segments = [
        np.hanning(len(phase)) * (np.sin(phase) + np.sin(2.7 * phase) + generator.normal(0, 0.2, len(phase))) / 8
        for phase in phases
    ]
    samples = np.concatenate([np.zeros(RATE // 4), *segments, np.zeros(RATE // 4)])
    return samples + generator.normal(0, 0.001, len(samples))


def make_speech_rows(count=16):
    """Write `count` audio pairs, and return manifest rows: noisy path, clean path, text, speaker and split."""
    generator = np.random.default_rng(0)
    rows = []
    for index in range(count):
        text = " ".join(generator.choice(WORDS, 3, replace=False))
        clean = synthesize_speech(text, index)
        write_audio(f"clean/{index}.wav", clean, RATE, subtype="FLOAT")
        write_audio(f"noisy/{index}.wav", clean + generator.normal(0, 0.02, len(clean)), RATE, subtype="FLOAT")
        split = {6: "validation", 7: "test"}.get(index % 8, "train")
        rows.append([f"noisy/{index}.wav", f"clean/{index}.wav", text, f"s{index % 8}", split])
    return rows


def write_pairs(rows=None, header="noisy,clean,text,speaker,split", name="pairs.csv"):
    return write_manifest(make_speech_rows() if rows is None else rows, header, name)


def plan_speech_run(method, dataset="pairs.csv", seed=0, labels=None, **settings):
    overrides = {} if read_method(method).track == "reading" else {"recogniser_dataset": "none"}
    return plan_run(dataset, method, seed=str(seed), labels=labels, settings=BRIEF | overrides | settings)


def train_speech_run(method, **options):
    pipeline.prepare_and_train(run := plan_speech_run(method, **options))
    return run


def prepare_speech_run(method, **options):
    run = plan_speech_run(method, **options)
    for dependency in run.get_dependencies():
        pipeline.prepare_and_train(dependency)
    pipeline.prepare_features(run.config)
    pipeline.prepare_splits([run])
    return run


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())
