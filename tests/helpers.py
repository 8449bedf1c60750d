import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

from semibreve import pipeline
from semibreve.core.fs import hash_json
from semibreve.data import dataset as dataset_module
from semibreve.features.store import FeatureStore
from semibreve.planning.method_spec import read_method
from semibreve.planning.recipes import get_bundled_protocol
from semibreve.planning.resolution import plan_run
from semibreve.planning.run_config import compute_run_key
from semibreve.tracks.tagging.spec import TAGGING

CHECKOUT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
TRACK_OF = {path.stem: read_method(path.stem).track for path in sorted((CHECKOUT / "methods").glob("[a-z]*.py"))}
SOURCE_OF = {name: read_method(name).key for name in TRACK_OF}
METHODS = [name for name, track in TRACK_OF.items() if track == "tagging"]
PITCHES = {"high": 1800, "low": 300, "middle": 800}
TINY = {"steps": 4, "batch_size": 4, "bands": 16}


def make_tone(pitch, seed, seconds=0.25, rate=8000):
    generator = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * pitch * generator.uniform(0.9, 1.1) * time) + 0.02 * generator.normal(
        size=len(time)
    )


def write_audio(path, samples, rate=8000, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def make_tones(root, per_class=10):
    for label, pitch in PITCHES.items():
        for take in range(per_class):
            write_audio(root / label / f"{take}.wav", make_tone(pitch, [pitch, take]))
    return root


def make_tone_rows(root="tones"):
    """Path, label and fold."""
    return [[f"{root}/{label}/{take}.wav", label, str(take % 2 + 1)] for label in PITCHES for take in range(10)]


def write_manifest(rows, header="path,label,fold", name="clips.csv"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return name


def open_dataset(name, reader=TAGGING.data.reader):
    return dataset_module.open_dataset(name, reader)


def prepare_run(dataset="tones", method="supervised", labels="50%", fold=None, seed=0, recipe="quick", **settings):
    fold = fold and str(fold)
    run = plan_run(
        str(dataset), method, labels=labels, fold=fold, seed=str(seed), recipe=recipe, settings=TINY | settings
    )
    pipeline.prepare_features(run.config)
    pipeline.prepare_splits([run])
    return run


def load_store(dataset, **settings):
    return FeatureStore.load(prepare_run(dataset, **settings).config.features_directory)


def train_and_load_weights(run):
    pipeline.train_run(run)
    return torch.load(run.directory / "weights.pt", weights_only=True)


def are_weights_equal(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def run_command(*arguments, status=0, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False, **options)
    result.text = result.stdout + result.stderr
    assert result.returncode == status, result.text[-4000:]
    return result


def run_semibreve(*arguments, **options):
    return run_command(BIN / "semibreve", *arguments, **options)


def write_suite(name="suite.yaml", **changes):
    suite = {"datasets": ["tones"], "methods": ["supervised"], "labels": ["50%"], "folds": [1], "set": TINY} | changes
    Path(name).write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in suite.items()))
    return name


def read_records(root="."):
    return {path.parent.name: json.loads(path.read_text()) for path in Path(root).glob("runs/*/*/*/*/result.json")}


def make_record(method="supervised", accuracy=0.5, fold=1, seed=0, labels="10%", dataset="birds", folds=5, **changes):
    """A record as the engine would write it, for two classes and 200 test clips."""
    right = round(accuracy * 100)
    terms = hash_json(dataset, changes.get("recipe_changes"), changes.pop("data_version", 0))
    version = changes.pop("version", 0)
    entry = hash_json(terms, method, changes.get("method_changes"), version)
    scores = {"precision": right / 100, "recall": right / 100, "f1": right / 100, "clips": 100}
    key = compute_run_key(entry, method, labels, fold, seed)
    data = {"key": hash_json(dataset), "origin": dataset, "title": dataset, "copy": "official"}
    data |= {
        "folds": list(range(1, folds + 1)),
        "licence": "",
        "citation": "",
        "synthetic": False,
        "development": False,
    }
    return {
        "schema": 1,
        "key": key,
        "path": f"runs/{terms}/quick/{entry}/{key}",
        "track": "tagging",
        "data": data,
        "dataset": dataset,
        "recipe": "quick",
        "method": method,
        "labels": labels,
        "fold": fold,
        "seed": seed,
        "protocol": get_bundled_protocol("quick", "tagging"),
        "terms": terms,
        "entry": entry,
        "source": SOURCE_OF[method] if method in SOURCE_OF and not version else hash_json(method, version),
        "control": "supervised",
        "settings": {"steps": 1000},
        "recipe_changes": {},
        "method_changes": {},
        "status": "finished",
        "metrics": {"accuracy": accuracy, "macro_f1": accuracy},
        "train_seconds": 10.0 + len(method),
        "steps": 1000,
        "device": "Test CPU",
        "threads": 1,
        "precision": "fp32",
        "ended": "2027-01-01T00:00:00",
        "clips": {"test": 200},
        "per_class": {"a": scores, "b": scores},
        "confusion": [[right, 100 - right], [100 - right, right]],
        "curve": [{"step": step, "losses": {"supervised": round(20 / step, 3)}} for step in range(20, 1001, 20)],
    } | changes


def save_record(record):
    path = Path(record["path"], "result.json" if record["status"] in {"finished", "collapsed"} else "failure.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record))
    return path
