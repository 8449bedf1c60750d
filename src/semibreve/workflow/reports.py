"""The summary and the failure report that the workflow prints on exit."""

import json

from semibreve.core.errors import MAX_ERRORS_SHOWN
from semibreve.core.paths import FAILURE, LOG, PUBLIC
from semibreve.records.locations import read_inventory
from semibreve.workflow.plans import Plan


def format_summary() -> str:
    return "\n\n".join(["", *read_inventory().get("tables", []), f"Leaderboard: {PUBLIC.absolute()}/index.html\n"])


def format_failures(plan: Plan) -> str:
    unfinished_runs = [run for run in plan.unfinished_runs.values() if not run.is_finished]
    lines = [
        f"{run}: {json.loads((run.directory / FAILURE).read_bytes())['error']}\n    Log: {run.directory / LOG}"
        for run in [run for run in unfinished_runs if (run.directory / FAILURE).exists()][:MAX_ERRORS_SHOWN]
    ]
    if len(lines) < len(unfinished_runs):
        lines.append("For the runs not listed here, see the lines above.")
    heading = f"{len(unfinished_runs):,} of {len(plan.runs):,} runs did not finish."
    return "\n  ".join([heading, *lines]) + "\nFix the cause and repeat the command: finished runs are kept.\n"
