"""Records for a leaderboard of many methods and corpora."""

from itertools import product

import numpy as np

from helpers import make_record, save_record

#: By name: the title, the label budget, the role and the number of test clips in the smaller class.
CORPORA = {
    "esc50": ("ESC-50", "5/class", "evaluation", 100),
    "speech_commands": ("Speech Commands", "10%", "evaluation", 100),
    "urbansound8k": ("UrbanSound8K", "10/class", "evaluation", 20),
    "esc10": ("ESC-10", "10%", "development", 100),
    "fsdd": ("Free Spoken Digit Dataset", "4/class", "development", 100),
}


def save_benchmark(gains, corpora=CORPORA, fold_count=3):
    """Save runs of the baseline, and of each method in `gains` with that mean gain, on each of `corpora`."""
    rng = np.random.default_rng(0)
    for name in corpora:
        title, budget, role, clip_count = CORPORA[name]
        template = make_record(dataset=name, folds=fold_count, curve=[])
        template["per_class"]["b"] = template["per_class"]["b"] | {"clips": clip_count}
        changes = {"data": template["data"] | {"title": title, role: True}, "per_class": template["per_class"]}
        cells = [("supervised", "100%", 0.35), ("supervised", budget, 0)]
        cells += [(method, budget, gain + rng.normal(0, 0.01)) for method, gain in gains.items()]
        for (method, labels, gain), fold in product(cells, range(1, fold_count + 1)):
            accuracy = round(0.55 + gain + rng.normal(0, 0.01), 2)
            metrics = {"accuracy": accuracy, "macro_f1": accuracy - 0.07}
            save_record(make_record(method, accuracy, fold, 0, labels, name, metrics=metrics, curve=[], **changes))
