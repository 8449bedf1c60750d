"""Field recordings with timed calls, and the command line in this process."""

import csv
import io
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

from helpers import write_audio
from semibreve.cli.main import main

RATE = 8000
CALL_PITCHES = {"owl": 600, "wren": 3000, "frog": 1500}
CALLS = [(1.0, 2.0, "owl"), (4.0, 5.0, "wren"), (7.0, 8.0, "owl"), (10.0, 11.0, "wren")]
SHORT_TRAINING = ["--method=supervised", "--set=steps=40", "--set=bands=16"]


def make_recording(calls=CALLS, seconds=14, seed=0, rate=RATE):
    generator = np.random.default_rng(seed)
    samples = generator.normal(0, 0.01, round(seconds * rate))
    for start, end, label in calls:
        indices = np.arange(round(start * rate), round(end * rate))
        pitch = CALL_PITCHES[label] * generator.uniform(0.95, 1.05)
        samples[indices] += 0.2 * np.sin(2 * np.pi * pitch * indices / rate)
    return samples


def write_annotated_recording(stem, calls=CALLS, seed=0):
    """Write `stem`.wav and its Raven table."""
    write_audio(f"{stem}.wav", make_recording(calls, seed=seed))
    rows = [f"{index}\t{start}\t{end}\t{label}\n" for index, (start, end, label) in enumerate(calls, 1)]
    Path(f"{stem}.Table.1.selections.txt").write_text(
        "Selection\tBegin Time (s)\tEnd Time (s)\tSpecies\n" + "".join(rows)
    )


def run_cli(*arguments):
    """Return the command's standard output. An error raises `SystemExit` with its message."""
    output = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with (
        # With a handler in place, `main` leaves the package's logger as it is.
        mock.patch.object(logging.getLogger("semibreve"), "handlers", [logging.NullHandler()]),
        mock.patch.object(sys, "argv", ["semibreve", *map(str, arguments)]),
        redirect_stdout(output),
    ):
        main()
    return output.buffer.getvalue().decode()


def parse_rows(text, delimiter=","):
    return list(csv.DictReader(io.StringIO(text), delimiter=delimiter))


def train_detector(fold="none", recording_count=4):
    """Train on annotated recordings in `field/`, and return the run's directory."""
    for seed in range(recording_count):
        write_annotated_recording(f"field/{seed}", seed=seed)
    run_cli("collect", "field", "--output=clips.csv")
    run_cli("train", "--dataset=clips.csv", f"--fold={fold}", *SHORT_TRAINING)
    return Path("runs/latest").resolve()


def assert_finds_calls(detections, calls=CALLS):
    """`detections` are `(start, end, label)`: one for each call, to within a window."""
    assert [label for *_, label in detections] == [label for *_, label in calls]
    np.testing.assert_allclose(
        [(float(start), float(end)) for start, end, _ in detections], [call[:2] for call in calls], atol=1
    )
