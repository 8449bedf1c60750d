"""The soundscapes mixer, and the readers of SPRSound and FSD50K on generated copies of their layouts."""

import json
from pathlib import Path

import numpy as np
import pytest

from helpers import load_store, make_tone, open_dataset, write_audio
from semibreve import Event, SemibreveError
from semibreve.core.plugins import load_plugin, read_sources
from semibreve.data.copies import fetch_corpus
from semibreve.data.splits.folds import Partition

DERIVED_PLUGIN = """
import shutil
from semibreve import Clip, Corpus

class Derived(Corpus):
    title = "Derived"
    folders = ["derived"]
    derived_from = ["synthetic"]
    sizes = {1: 1}

    def clips(self, root):
        yield Clip(root / "a.wav", "a", fold=1)

    def derive(self, root, *sources):
        shutil.copy(sources[0][0].path, root / "a.wav")
"""


def load_dataset_plugin(name):
    return load_plugin("datasets", read_sources("datasets", name))


def write_plugin(name, text):
    Path("datasets").mkdir(exist_ok=True)
    Path(f"datasets/{name}.py").write_text(text)


def test_soundscape_events_are_exactly_where_the_sounds_are_audible():
    soundscapes = load_dataset_plugin("soundscapes")
    rate = soundscapes.RATE
    generator = np.random.default_rng(0)
    sounds = {}
    for name, pitch in {"low": 1000, "high": 4000}.items():
        tone = make_tone(pitch, 0, 0.5, rate)
        clip = np.concatenate([np.zeros(rate), tone, 1e-3 * generator.normal(size=rate), tone, np.zeros(rate)])
        sounds[name] = soundscapes.find_sounds(clip)
        assert [len(sound) / rate for sound in sounds[name]] == pytest.approx([0.5, 0.5], abs=0.025)
    textures = {"hiss": [generator.normal(size=4 * rate)]}
    samples, events = soundscapes.mix_soundscape(sounds, textures, 40, generator)
    assert len(samples) == 60 * rate
    assert any(first.start < second.start < first.end for first in events for second in events)
    powers = np.abs(np.fft.rfft(samples.reshape(-1, 800) * np.hanning(800))) ** 2
    times = (np.arange(len(powers)) + 0.5) * 800 / rate
    for name, bins in {"low": slice(40, 62), "high": slice(165, 240)}.items():
        peaks = powers[:, bins].max(1)
        is_audible = peaks > 6 * np.median(peaks)
        depths = np.max(
            [np.minimum(times - event.start, event.end - times) for event in events if event.label == name], 0
        )
        assert is_audible[depths > 0.04].all()
        assert not is_audible[depths < -0.04].any()


def test_no_source_recording_is_in_two_soundscape_sites(real_data):
    soundscapes = load_dataset_plugin("soundscapes")
    sites = soundscapes.assign_sites(open_dataset("esc10").clip_index.clips)
    sources = [{clip.path.name.split("-")[1] for clip in site} for site in sites]
    assert sum(map(len, sources)) == len(set().union(*sources))
    assert [len({clip.label for clip in site}) for site in sites] == [10] * 9


def test_a_derived_corpus_fetches_its_source_and_refuses_an_altered_one():
    write_plugin("derived", DERIVED_PLUGIN)
    fetch_corpus("derived")
    assert open_dataset("derived").verification == "official"
    Path("data/derived").rename("old")
    write_audio("data/synthetic/hum-1-0.wav", make_tone(300, 0))
    with pytest.raises(SemibreveError, match="derived from Generated sounds, whose local copy is altered"):
        fetch_corpus("derived")


def test_sprsound_has_normal_breaths_as_background_and_no_negative_from_a_poor_record():
    sprsound = load_dataset_plugin("sprsound")
    events = [
        {"start": "100", "end": "900", "type": "Normal"},
        {"start": "1500", "end": "2250", "type": "Wheeze+Crackle"},
    ]
    records = {
        "1_a": ("CAS & DAS", events),
        "2_b": ("Normal", events[:1]),
        "3_c": ("Poor Quality", []),
        "_d": ("Normal", []),
    }
    for directory, _ in sprsound.DIRECTORIES.values():
        Path(directory).mkdir(parents=True)
        for name, (quality, record_events) in records.items():
            record = {"record_annotation": quality, "event_annotation": record_events}
            Path(directory, f"{name}.json").write_text(json.dumps(record))
    clips = list(sprsound.SPRSound().clips(Path()))
    expected = [("1", (Event("Crackle", 1.5, 2.25), Event("Wheeze", 1.5, 2.25))), ("2", ())]
    assert [(clip.group, clip.events) for clip in clips if clip.split == "train"] == [*expected, ("3", None)]
    assert [(clip.group, clip.events) for clip in clips if clip.split == "test"] == expected


def test_the_sprsound_splits_share_no_patient(real_data):
    if not (real_data / "SPRSound").is_dir():
        pytest.skip("SEMIBREVE_DATA has no SPRSound")
    dataset = open_dataset("sprsound")
    assert dataset.verification == "official"
    clips = dataset.clip_index.clips
    assert len({(clip.group, clip.split) for clip in clips}) == len({clip.group for clip in clips})


def test_fsd50k_keeps_its_split_and_all_of_a_long_clip():
    tables = {
        "dev": 'fname,labels,mids,split\n1,"Guitar,Music","/m/a,/m/b",train\n2,Music,/m/b,val\n',
        "eval": 'fname,labels,mids\n3,"Bark,Music","/m/c,/m/b"\n',
    }
    for subset, seconds_by_name in {"dev": {1: 0.3, 2: 1}, "eval": {3: 10}}.items():
        for name, seconds in seconds_by_name.items():
            write_audio(f"data/FSD50K/FSD50K.{subset}_audio/{name}.wav", make_tone(300, name, seconds, 44_100), 44_100)
        Path("data/FSD50K/FSD50K.ground_truth").mkdir(exist_ok=True)
        Path(f"data/FSD50K/FSD50K.ground_truth/{subset}.csv").write_text(tables[subset])
    with pytest.raises(SemibreveError, match="split test has 1 clips, not 10,231"):
        open_dataset("fsd50k")
    sizes = dict.fromkeys(["train", "validation", "test"], 1)
    write_plugin("sample", f"{read_sources('datasets', 'fsd50k')['fsd50k']}\n    sizes = {sizes}\n")
    store = load_store("sample", labels="100%")
    assert store.classes == ["Bark", "Guitar", "Music"]
    rows = zip(store.folds.partitions[0], store.targets.clip_targets.tolist(), np.diff(store.offsets), strict=True)
    assert sorted(rows) == [
        (Partition.TRAIN, [0, 1, 1], 1),
        (Partition.VALIDATION, [0, 0, 1], 1),
        (Partition.TEST, [1, 0, 1], 3),
    ]
