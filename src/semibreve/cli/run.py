"""`semibreve run`: executes Snakemake with the bundled Snakefile in the current directory."""

import argparse
import json
import os
import sys
from itertools import pairwise

from semibreve.core.paths import BUNDLED

CORE_COUNT_FLAGS = ("--cores", "-c", "--jobs", "-j", "--profile")


def _resolve_profiles(argv: list[str]) -> list[str]:
    """Replace the name after `--profile` with the bundled profile's path, unless that name is a local path."""
    tokens = []
    for argument in argv:
        tokens += argument.split("=", 1) if argument.startswith("--profile=") else [argument]
    profiles = {path.name: str(path) for path in (BUNDLED / "profiles").iterdir() if not os.path.exists(path.name)}
    return [profiles.get(token, token) if flag == "--profile" else token for flag, token in pairwise(["", *tokens])]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "semibreve run [SUITE] [Snakemake's flags]"
    parser.description = (
        "SUITE is a bundled suite's name or a YAML file; the default is demo. "
        "Flags are passed to Snakemake, such as --cores 4 (default: all), --dry-run, "
        "--use-singularity or --profile slurm. "
        "--config skip=published skips the runs that have a record in results/."
    )


def main(arguments: argparse.Namespace) -> None:
    argv = _resolve_profiles(arguments.raw_arguments)
    if argv and not argv[0].startswith("-"):
        # Snakemake keeps only its last --config, and reads the values as YAML.
        suite_assignment = f"suite={json.dumps(argv.pop(0))}"
        config_indices = [index for index, argument in enumerate(argv) if argument in {"--config", "-C"}]
        if config_indices:
            argv.insert(config_indices[-1] + 1, suite_assignment)
        else:
            argv += ["--config", suite_assignment]
    core_flags = [] if any(argument.startswith(CORE_COUNT_FLAGS) for argument in argv) else ["--cores=all"]
    os.execv(
        sys.executable,
        [sys.executable, "-P", "-m", "snakemake", f"--snakefile={BUNDLED}/Snakefile", *core_flags, *argv],
    )
