"""`semibreve check`."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import replace

from semibreve.core.config import parse_assignments
from semibreve.core.errors import error_context
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import MethodSpec, read_method
from semibreve.planning.run_config import Run
from semibreve.tracks.base import Fixture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the method to check")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a method, network or recipe setting"
    )


def main(arguments: argparse.Namespace) -> None:
    plugin = read_method(arguments.name)
    settings = parse_assignments(arguments.set)
    from semibreve.execution.file_reads import check_input_files, record_file_reads
    from semibreve.execution.method_check import CheckResult, MethodChecker
    from semibreve.execution.trials import open_trial_workspace

    verdicts = set()
    runs: list[Run] = []

    def prepare_run(method: MethodSpec, run_settings: Mapping[str, object], fixture: Fixture) -> Run:
        run = prepare_fixture_run(method, run_settings, fixture, workspace=workspace)
        runs.extend([*run.get_dependencies(), run])
        return run

    def print_result(result: CheckResult) -> None:
        print(f"{result.verdict:6}{result.name}: {result.detail}", flush=True)
        verdicts.add(result.verdict)

    with open_trial_workspace() as workspace, record_file_reads() as reads:
        for result in MethodChecker(plugin, settings, prepare_run).run_checks():
            print_result(result)
        if plugin.multi_label and "FAIL" not in verdicts:
            with error_context("On multi-label data"):
                for result in MethodChecker(plugin, settings, prepare_run, is_multi_label=True).run_checks():
                    print_result(replace(result, name=f"multi-label {result.name}"))
        print_result(check_input_files(reads, [run.config for run in runs]))
    sys.exit(1 if "FAIL" in verdicts else 0)
