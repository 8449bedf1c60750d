import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from helpers import CHECKOUT, make_tones

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

REAL_DATA = Path(os.environ.get("SEMIBREVE_DATA") or CHECKOUT.parent / "shared" / "data").absolute()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Each test works in an empty directory, on the CPU, and finds no corpus unless it asks for one."""
    directory = tmp_path / "work"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.delenv("SEMIBREVE_DATA", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return directory


@pytest.fixture
def real_data(monkeypatch):
    if not (REAL_DATA / "ESC-10").is_dir():
        pytest.skip("SEMIBREVE_DATA names no directory of real audio")
    monkeypatch.setenv("SEMIBREVE_DATA", str(REAL_DATA))
    return REAL_DATA


@pytest.fixture
def tones():
    return make_tones(Path("tones"))
