"""Starts a job inside a container, under `python -I`.

It imports this package by file path. Adding its parent to `sys.path` would also expose the host's other packages.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location("semibreve", Path(__file__).parents[1] / "__init__.py")
assert spec
assert spec.loader
sys.modules["semibreve"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["semibreve"])
runpy.run_module("semibreve.workflow.jobs", run_name="__main__")
