"""`semibreve board`: build the leaderboard."""

import argparse

from semibreve.core.errors import SemibreveError, error_context
from semibreve.core.paths import EXAMPLE_MODELS, MODEL, RESULT
from semibreve.leaderboard.site import write_site
from semibreve.records.example_models import read_example_models
from semibreve.records.locations import require_results
from semibreve.records.selection import Scope
from semibreve.workflow.reports import format_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scope_group = parser.add_mutually_exclusive_group()
    scope_group.add_argument("--published", action="store_true", help="use results/ only, for a public leaderboard")
    scope_group.add_argument("--suite", help="show this suite's runs only, published or local")
    parser.add_argument("--own-audio", action="store_true", help="include audio examples from your own datasets")
    parser.add_argument(
        "--audio", action="store_true", help="make audio examples with results/models/, fetching their corpora"
    )
    parser.add_argument("--pdf", action="store_true", help="also write the figures as PDF, to public/figures/")
    parser.add_argument("--against", metavar="ROW", help="the row that gains in paper/ and figures/ are measured from")


def _make_audio_examples() -> None:
    """Make the examples of each published model, unless they are in the cache."""
    if not (models := read_example_models()):
        raise SemibreveError(f"--audio needs a run's {MODEL} and {RESULT} in a subdirectory of {EXAMPLE_MODELS}/.")
    for model in models:
        if model.examples_path.exists():
            continue
        # Deferred: these import torch.
        from semibreve.execution.audio_examples import save_audio_examples
        from semibreve.inference.loading import load_model
        from semibreve.pipeline import prepare_data
        from semibreve.records.replanning import plan_record

        denoiser, _ = load_model(model.directory)
        with error_context(str(model.directory)):
            run = plan_record(model.record, {})
            prepare_data(run)
            save_audio_examples(run, denoiser.graph, model.examples_path)


def main(arguments: argparse.Namespace) -> None:
    planned_runs = []
    if arguments.suite:
        # Deferred: planning imports libraries that the leaderboard does not need.
        from semibreve.planning.suites import plan_suite

        planned_runs = plan_suite(arguments.suite)
    if arguments.published:
        require_results()
    scope: Scope = "planned" if arguments.suite else "published" if arguments.published else "all"
    if arguments.audio:
        _make_audio_examples()
    write_site(
        planned_runs, scope, include_user_audio=arguments.own_audio, against=arguments.against, with_pdf=arguments.pdf
    )
    print(format_summary())
