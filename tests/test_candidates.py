"""`semibreve candidates`, and the suite `tuning`."""

from argparse import Namespace
from dataclasses import replace

import pytest

from helpers import METHODS, write_suite
from semibreve import SemibreveError
from semibreve.cli import candidates
from semibreve.planning.suites import plan_suite
from semibreve.records.candidates import collect_candidates
from semibreve.records.schema import Record


def save_scores(suite, pool_accuracies):
    """Write a record for each threshold and fold, whose test accuracy is in the opposite order."""
    for run in plan_suite(suite):
        if accuracy := pool_accuracies.get((run.config.method_settings.get("threshold"), run.fold)):
            record = replace(
                Record.from_run(run),
                status="finished",
                train_seconds=1.0,
                metrics={"accuracy": 1 - accuracy},
                diagnostics={"pool_accuracy": accuracy},
                ended="2027-01-01T00:00:00",
            )
            run.directory.mkdir(parents=True)
            (run.directory / "result.json").write_text(record.to_json())


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({(0.9, 1): 0.9, (0.9, 2): 0.5}, [["threshold=0.9", "70.0", "70.0", "best"], ["defaults", "60.0", "60.0"]]),
        ({(0.9, 1): 0.6, (0.9, 2): 0.6}, [["threshold=0.9", "60.0", "60.0"], ["defaults", "60.0", "60.0", "best"]]),
        ({(0.9, 1): 0.9}, [["threshold=0.9", "-", "-"], ["defaults", "60.0", "60.0"]]),
    ],
    ids=["highest mean", "tie", "missing run"],
)
def test_the_best_candidate_has_the_highest_pool_accuracy(tones, capsys, scores, expected):
    suite = write_suite(methods=[{"method": "fixmatch", "threshold": [0.9, 0.7]}], folds=[1, 2])
    save_scores(suite, {(0.7, 1): 0.6, (0.7, 2): 0.6} | scores)
    candidates.main(Namespace(suite=suite))
    assert [line.split()[1:] for line in capsys.readouterr().out.splitlines()[3:]] == expected


def test_a_suite_without_a_sweep_is_rejected(tones):
    with pytest.raises(SemibreveError, match="no method with several candidate settings"):
        candidates.main(Namespace(suite=write_suite()))


def test_the_tuning_suite_gives_every_benchmark_method_three_candidates_with_its_defaults():
    sweeps = collect_candidates(plan_suite("tuning"), {})
    assert sweeps.keys() == {run.config.method.name for run in plan_suite("benchmark")} - {"simclr"}
    assert sweeps.keys() == set(METHODS) - {"simclr"}
    for sweep in sweeps.values():
        assert sorted(bool(candidate.changes) for candidate in sweep) == [False, True, True]
