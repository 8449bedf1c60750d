"""The bundled dataset plugins, on real metadata and audio."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile

from helpers import load_store, make_tone, open_dataset, run_semibreve, write_audio
from semibreve import SemibreveError
from semibreve.core.plugins import load_plugin, read_sources
from semibreve.data.audio import decode_clip
from semibreve.data.copies import get_public_title
from semibreve.data.splits.folds import Partition


def instantiate_corpus(name):
    module = load_plugin("datasets", read_sources("datasets", name))
    classes = (value for value in vars(module).values() if isinstance(value, type))
    return next(value for value in classes if value.__module__ == module.__name__)()


def list_clips_or_skip(real_data, name):
    corpus = instantiate_corpus(name)
    if not (root := real_data / corpus.folders[0]).is_dir():
        pytest.skip(f"SEMIBREVE_DATA has no {root.name}")
    return list(corpus.clips(root))


@pytest.mark.parametrize(
    ("name", "sizes", "class_count"),
    [
        ("clo43sd", [1008, 1000, 1022, 985, 1002], 43),
        ("esc10", [80] * 5, 10),
        ("esc50", [400] * 5, 50),
        ("fsdd", [500] * 6, 10),
        ("urbansound8k", [873, 888, 925, 990, 936, 823, 838, 806, 816, 837], 10),
    ],
)
def test_fold_sizes_and_class_count_are_official(real_data, name, sizes, class_count):
    clips = list_clips_or_skip(real_data, name)
    assert Counter(clip.fold for clip in clips) == dict(enumerate(sizes, 1))
    assert len({clip.label for clip in clips}) == class_count
    assert not instantiate_corpus(name).shortfall(clips)


@pytest.mark.parametrize(
    ("name", "expected"), [("speech_commands", (9_981, 11_005, 35)), ("speech_commands_v1", (6_798, 6_835, 30))]
)
def test_speech_commands_splits_are_official_and_speaker_disjoint(real_data, name, expected):
    clips = list_clips_or_skip(real_data, name)
    counts = Counter(clip.split for clip in clips)
    assert (counts["validation"], counts["test"], len({clip.label for clip in clips})) == expected
    assert len({(clip.group, clip.split) for clip in clips}) == len({clip.group for clip in clips})


@pytest.mark.parametrize(
    ("name", "min_clip_count", "max_seconds"), [("urbansound8k", 26, 4.1), ("speech_commands", 30, 1)]
)
def test_each_sample_clip_decodes(real_data, name, min_clip_count, max_seconds):
    present = [
        clip
        for clip in instantiate_corpus(name).clips(real_data / instantiate_corpus(name).folders[0])
        if clip.path.exists()
    ]
    assert len(present) >= min_clip_count
    for clip in present[:100]:
        blocks = []
        audio_info = decode_clip(clip, instantiate_corpus(name).sample_rate, blocks.append)
        assert audio_info.digest
        assert 0 < audio_info.seconds <= max_seconds
        assert len(np.concatenate(blocks)) == pytest.approx(
            audio_info.seconds * instantiate_corpus(name).sample_rate, abs=1
        )


def test_an_incomplete_copy_is_rejected(real_data, monkeypatch):
    shutil.copytree(real_data / "UrbanSound8K" / "metadata", "copies/UrbanSound8K/metadata")
    shutil.copytree(real_data / "ESC-10", "copies/ESC-10", ignore=shutil.ignore_patterns("1-100032-A.ogg"))
    monkeypatch.setenv("SEMIBREVE_DATA", "copies")
    with pytest.raises(SemibreveError, match=r"incomplete copy(.|\n)*8,732 of 8,732 listed files are missing"):
        open_dataset("urbansound8k")
    with pytest.raises(SemibreveError, match="Dog bark has 7 clips in fold 1, not 8"):
        open_dataset("esc10")


def test_dataset_key_is_unchanged_by_a_download_but_differs_for_an_altered_copy(real_data, monkeypatch):
    present = [open_dataset(name) for name in ("esc10", "fsdd")]
    monkeypatch.delenv("SEMIBREVE_DATA")
    assert [(dataset.key, dataset.verification) for dataset in present] == [
        (open_dataset(name).key, "official") for name in ("esc10", "fsdd")
    ]
    shutil.copytree(real_data / "ESC-10", "data/ESC-10", copy_function=shutil.copyfile)
    target_path, source_path, *_ = Path("data/ESC-10/002 - Rain").iterdir()
    target_path.write_bytes(source_path.read_bytes())
    assert open_dataset("esc10").verification == "altered"
    assert open_dataset("esc10").key != present[0].key


def test_each_fsdd_fold_tests_one_held_out_speaker(real_data):
    speakers = np.array([clip.group for clip in open_dataset("fsdd").clip_index.clips])
    for partitions in load_store("fsdd").folds.partitions:
        (test_speaker,) = set(speakers[partitions == Partition.TEST])
        assert test_speaker not in speakers[partitions == Partition.TRAIN]


@pytest.mark.parametrize(
    "name", ["clo43sd", "esc10", "esc50", "fsdd", "speech_commands", "speech_commands_v1", "urbansound8k"]
)
def test_a_corpus_shows_its_licence_and_citation_before_any_download(name):
    text = run_semibreve("inspect", name).stdout
    assert f"Licence: {instantiate_corpus(name).licence}\nCitation: {instantiate_corpus(name).citation}" in text
    assert not Path("data").exists()


def test_the_role_of_a_corpus_is_outside_its_key():
    roles = {name: open_dataset(name) for name in ("clo43sd", "esc10", "fsdd", "esc50", "speech_commands_v1")}
    assert [(dataset.development, dataset.evaluation) for dataset in roles.values()] == [
        *[(True, False)] * 3,
        *[(False, True)] * 2,
    ]
    assert (roles["esc50"].key, open_dataset("speech_commands").key) == ("cf3fde64519eaea5", "fd40d7f5bd72c812")
    assert roles["speech_commands_v1"].key != "fd40d7f5bd72c812"
    assert get_public_title("speech_commands_v1") == "Speech Commands v0.01"


def test_clo43sd_keeps_one_file_per_call_and_each_bird_in_one_fold():
    audio = Path("calls/audio")
    series = [f"AMRE_23803900{bird}_" for bird in range(6)] + ["AMRE2380-39000", "AMREFC", "KEWAFC"]
    names = [f"{prefix}{call:02}01" for prefix in series for call in range(10)]
    for seed, name in enumerate(names):
        write_audio(audio / f"{name}.wav", make_tone(2000, seed) * np.hanning(2000))
    samples, _ = soundfile.read(audio / "AMRE_238039001_0001.wav")
    write_audio(audio / "AMRE_238039002_9901.wav", samples[100:])
    samples, _ = soundfile.read(audio / "KEWAFC0001.wav")
    write_audio(audio / "KEWAFC9901.wav", 0.9 * samples[37:-50])
    clips = list(instantiate_corpus("clo43sd").clips(audio.parent))
    assert sorted(clip.path.stem for clip in clips) == sorted(names)
    assert sorted(Counter(clip.group for clip in clips if clip.group).values()) == [10, 10, 10, 20, 20]
    assert len({(clip.group, clip.fold) for clip in clips if clip.group}) == 5
    assert Counter(clip.fold for clip in clips if clip.label == "KEWA") == dict.fromkeys(range(1, 6), 2)
    (audio / "KEWAFC0101.wav").write_text("text")
    with pytest.raises(SemibreveError, match=r"KEWAFC0101\.wav is not a 16-bit WAV file"):
        list(instantiate_corpus("clo43sd").clips(audio.parent))
