"""The `quick` recipe's features, views, network and schedule."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import semibreve
from helpers import PITCHES, make_tone, prepare_run, write_audio
from semibreve import SemibreveError, pipeline
from semibreve.core.config import build_dataclass
from semibreve.execution.runner import build_trainer
from semibreve.features.config import Frontend, choose_fft_size
from semibreve.features.log_mel import LogMel
from semibreve.planning.resolution import plan_run
from semibreve.tracks.tagging.augment import Augmenter
from semibreve.tracks.tagging.experiment import count_training_steps
from semibreve.tracks.tagging.networks import Network, NetworkConfig
from semibreve.tracks.tagging.settings import TaggingSettings

FRONTEND = Frontend(8000, 2000, 16, 256, 64, 1, -60, peak_normalise=True)


def make_augmenter(**options):
    return Augmenter(100, torch.zeros(1, 16), None, np.random.default_rng(0), 32, **options)


def make_draws(augmenter, clip_count):
    return torch.rand(clip_count, augmenter.draw_count, generator=torch.Generator().manual_seed(0))


def write_marking_augmentation(strong_expression="clips * 0 + 1"):
    Path("augmentations").mkdir()
    Path("augmentations/marker.py").write_text(
        f"def augment(clips, strong):\n    return {strong_expression} if strong else clips * 0\n"
    )


@pytest.mark.parametrize(
    ("sample_rate", "seconds", "expected"),
    [(44_100, 5, 2048), (16_000, 1, 512), (22_050, 0.25, 256), (48_000, 0.5, 1024), (8000, 0.25, 256), (2000, 1, 64)],
)
def test_the_fft_size_follows_the_clip_length(sample_rate, seconds, expected):
    assert choose_fft_size(sample_rate, seconds) == expected


def test_peak_normalised_features_ignore_each_windows_gain():
    tone = torch.from_numpy(make_tone(800, 0)).float()
    tone[1000:] = 0
    windows = torch.stack([tone, tone / 1000, tone * 0])
    loud, quiet, silent = LogMel(FRONTEND)(windows)
    torch.testing.assert_close(quiet, loud, rtol=0, atol=1e-2)
    assert [loud.max(), loud.min(), silent.max(), silent.min()] == pytest.approx([0, -60, -60, -60], abs=1e-3)
    absolute_loud, absolute_quiet, _ = LogMel(replace(FRONTEND, peak_normalise=False))(windows)
    assert absolute_loud.max() - absolute_quiet.max() == pytest.approx(60, abs=1e-2)


def test_a_relative_floor_must_be_negative():
    with pytest.raises(SemibreveError, match="floor_db must be negative, not 0"):
        plan_run("esc10", "supervised", settings={"floor_db": 0})


def test_a_file_that_is_30_db_quieter_keeps_its_prediction(tones):
    run = prepare_run(steps=20)
    pipeline.train_run(run)
    model = semibreve.load(run.directory)
    loud, quiet = (
        model.predict(
            [
                write_audio(f"{gain}/{pitch}.wav", gain * make_tone(pitch, 0), subtype="PCM_16")
                for pitch in PITCHES.values()
            ]
        )
        for gain in (1, 10**-1.5)
    )
    assert quiet.label.tolist() == loud.label.tolist()
    assert quiet.confidence.tolist() == pytest.approx(loud.confidence.tolist(), abs=2e-3)


@pytest.mark.parametrize("event_frame", [0, 50, 99])
def test_a_loud_crop_contains_a_short_event(event_frame):
    clips = torch.full((200, 100, 16), -80.0)
    clips[:, event_frame] = 0

    def count_hits(augmenter):
        return int((augmenter(clips, make_draws(augmenter, 200), strong=False).amax((1, 2)) > -55).sum())

    assert count_hits(make_augmenter(prefers_loud_frames=True)) == 200
    assert count_hits(make_augmenter()) < 100


def test_a_strong_view_and_its_masks_follow_the_clips_level():
    clips = torch.randn(4, 100, 16, generator=torch.Generator().manual_seed(0)) * 10
    augmenter = make_augmenter(prefers_loud_frames=True)
    loud, quiet = (augmenter(clips + gain_db, make_draws(augmenter, 4), strong=True) for gain_db in (0, -40))
    assert (loud.std(1) < 1e-3).any()
    torch.testing.assert_close(quiet + 40, loud, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "weak_fraction", "expected"),
    [
        ("supervised", 0.5, [[1, 0, 1, 0]]),
        ("supervised", 0.25, [[1, 1, 1, 0]]),
        ("supervised", 1, [[0, 0, 0, 0]]),
        ("supervised", 0, [[1, 1, 1, 1]]),
        ("mean_teacher", 0.5, [[1, 0, 1, 0], [0, 0, 0, 0]]),
        ("defixmatch", 0.5, [[0, 0, 0, 0], [1, 1, 1, 1]]),
    ],
)
def test_a_fraction_of_the_first_labelled_view_is_weak(tones, method, weak_fraction, expected):
    write_marking_augmentation()
    experiment, _ = build_trainer(prepare_run(method=method, augmentation="marker", weak_fraction=weak_fraction))
    batch = experiment.get_batch(1)
    assert [view[:, 0, 0].tolist() for view in batch.labelled] == expected
    assert all(len(view.unique()) == 1 for view in batch.unlabelled)


def test_a_mixed_view_keeps_the_order_of_its_labels(tones):
    mixed, plain = (build_trainer(prepare_run(augment=False, weak_fraction=value))[0] for value in (0.5, 0))
    assert torch.equal(mixed.get_batch(0).labelled[0], plain.get_batch(0).labelled[0])


def test_weak_and_strong_views_of_different_shapes_are_rejected(tones):
    write_marking_augmentation("clips[:, :16]")
    with pytest.raises(SemibreveError, match="cannot share a batch"):
        build_trainer(prepare_run(augmentation="marker"))[0].get_batch(0)


@pytest.mark.parametrize("bands", [8, 15, 64, 77])
def test_band_cnn_accepts_any_band_and_frame_count(bands):
    network = Network(NetworkConfig("band_cnn", 3, 0, 1, False, bands=bands))
    assert {network.embed(torch.randn(2, frames, bands)).shape for frames in (8, 33)} == {(2, network.width)}


@pytest.mark.parametrize(
    ("settings", "expected_steps", "expected_minutes"),
    [
        ({}, [2000, 2400, 4000], 30),
        ({"max_steps": 500}, [500, 500, 500], 30),
        ({"max_steps": 8000}, [2000, 2400, 8000], 60),
        ({"steps": 12_000}, [12_000] * 3, 90),
        ({"epochs": 2}, [20] * 3, 30),
    ],
)
def test_the_schedule_grows_with_the_training_set_unless_it_is_set(settings, expected_steps, expected_minutes):
    config = plan_run("esc10", "supervised", settings=settings).config
    values = build_dataclass(TaggingSettings, config.settings)
    assert [count_training_steps(values, window_count, 10) for window_count in (30, 800, 50_000)] == expected_steps
    assert config.minutes == expected_minutes


def test_max_steps_excludes_steps():
    with pytest.raises(SemibreveError, match="exactly one of steps, epochs and max_steps"):
        plan_run("esc10", "supervised", settings={"steps": 5, "max_steps": 9})


def test_a_record_has_the_pools_accuracy_and_macro_f1(tones):
    diagnostics = pipeline.train_run(prepare_run(validation=0.2))["diagnostics"]
    assert diagnostics.keys() == {"pool_accuracy", "pool_macro_f1", "validation_accuracy", "validation_macro_f1"}
