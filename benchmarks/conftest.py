"""Collects each measurement with its target, and prints them in the summary. A missed target fails no test."""

import pytest

from semibreve.core.formatting import format_table

SUMMARY_ROWS = []


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(benchmark):
    def add_measurement(name, value, unit, *, minimum=None, maximum=None, detail=""):
        target = f"≥ {minimum:g}" if minimum else f"≤ {maximum:g}" if maximum else ""
        is_missed = (minimum and value < minimum) or (maximum and value > maximum)
        benchmark.extra_info[name] = value
        SUMMARY_ROWS.append([name, detail, f"{value:.3g} {unit}", target, "MISSED" if is_missed else ""])

    return add_measurement


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("Measurements and targets")
    terminalreporter.line(format_table([["Benchmark", "Detail", "Value", "Target", ""], *SUMMARY_ROWS], text_columns=2))
