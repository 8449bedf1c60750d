"""Speech manifests, pairs, splits and corpora."""

import io
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from server import serve_bytes
from speech_helpers import RATE, make_speech_rows, plan_speech_run, prepare_speech_run, write_pairs

from helpers import open_dataset, run_semibreve, write_audio
from semibreve import Lexicon, SemibreveError, pipeline, words_of
from semibreve.data.copies import fetch_corpus
from semibreve.data.manifests.speech import read_speech_manifest
from semibreve.data.splits.folds import Partition
from semibreve.data.splits.split import Split
from semibreve.features.speech_extraction import align_pair
from semibreve.features.speech_store import SpeechStore
from semibreve.planning.resolution import plan_run
from semibreve.tracks.speech.spec import SPEECH_DATA


def load_speech_store(name):
    run_config = plan_speech_run("noisy", name).config
    pipeline.prepare_features(run_config)
    return SpeechStore.load(run_config.features_directory)


def test_case_accents_and_punctuation_do_not_matter():
    assert words_of("“DON’T” go,  well-known Café! 'Tis") == ("don't", "go", "well", "known", "cafe", "tis")


@given(st.text())
def test_word_normalisation_is_idempotent(text):
    assert words_of(" ".join(words_of(text))) == words_of(" ".join(words_of(" ".join(words_of(text)))))
    assert not any(character.isspace() for word in words_of(text) for character in word)


def test_an_unknown_word_is_reported_and_a_lexicon_supplies_it():
    rows = make_speech_rows()
    rows[2][2] = "see blorple 42"
    with pytest.raises(SemibreveError, match=r"pairs.csv:4: no pronunciation .* 'blorple', '42'.*lexicon.txt"):
        open_dataset(write_pairs(rows), SPEECH_DATA.reader)
    Path("lexicon.txt").write_text("word\tphones\nBLORPLE\tb l ao1 r\n42,T UW\nsee(2) S AY\n", "utf-16")
    clips = open_dataset("pairs.csv", SPEECH_DATA.reader).clip_index.clips
    assert (("S", "AY"), ("B", "L", "AO", "R"), ("T", "UW")) in [clip.speech.phones for clip in clips]
    Path("lexicon.txt").write_text("fine F AY N\nblorple B X\n")
    with pytest.raises(SemibreveError, match=r"lexicon.txt:2: 'X' is none of"):
        Lexicon(Path("lexicon.txt"))


def test_manifest_formatting_does_not_change_the_dataset_key():
    rows = make_speech_rows()
    lines = [";".join([row[4].upper(), f'"{row[2].title()}!"', *row[:2], row[3]]) for row in reversed(rows)]
    text = "\r\n".join(["Our recordings;;;;", "", "Subset;Transcript;Noisy File;Clean_Path;Speaker ID", *lines, ";;;;"])
    Path("other.csv").write_bytes(text.encode("utf-8-sig"))
    assert open_dataset("other.csv", SPEECH_DATA.reader).key == open_dataset(write_pairs(rows), SPEECH_DATA.reader).key


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [("verdict", "Misread", True), ("verdict", "OK", False), ("correct", "no", True), ("misread", "0", False)],
)
def test_verdict_columns_are_parsed(column, cell, expected):
    manifest = write_pairs([[row[0], row[2], cell] for row in make_speech_rows(4)], f"audio,prompt,{column}")
    assert {clip.speech.is_misread for clip in open_dataset(manifest, SPEECH_DATA.reader).clip_index.clips} == {
        expected
    }


def test_an_ambiguous_verdict_is_rejected():
    with pytest.raises(SemibreveError, match=r"pairs.csv:2: the verdict '1' could mean either"):
        open_dataset(
            write_pairs([[row[0], row[2], 1] for row in make_speech_rows(4)], "audio,prompt,verdict"),
            SPEECH_DATA.reader,
        )


@given(st.integers(-8000, 8000), st.integers(0, 3000), st.sampled_from([1, -1]))
def test_a_shifted_pair_is_aligned(lag, trimmed_count, polarity):
    clean = np.random.default_rng(0).normal(size=2 * RATE).astype(np.float32)
    noisy = np.concatenate(
        [np.zeros(max(lag, 0), np.float32), polarity * clean[max(-lag, 0) : len(clean) - trimmed_count]]
    )
    aligned_noisy, aligned_clean, estimated_lag = align_pair(noisy, clean)
    assert estimated_lag == lag
    np.testing.assert_array_equal(aligned_noisy, polarity * aligned_clean)


def test_real_noisy_files_match_only_their_clean_files(real_data):
    paths = sorted((real_data / "voicebank/clean_testset_wav").iterdir())
    clean_signals = [soundfile.read(path)[0] for path in paths]
    for index, path in enumerate(paths):
        noisy = soundfile.read(real_data / "voicebank/noisy_testset_wav" / path.name)[0]
        assert align_pair(noisy, clean_signals[index])[2] == 0
        with pytest.raises(SemibreveError, match="does not match"):
            align_pair(noisy, clean_signals[index - 1])


def test_a_pair_with_clock_drift_is_rejected():
    clean = np.random.default_rng(0).normal(size=70 * RATE)
    with pytest.raises(SemibreveError, match="drifts"):
        align_pair(np.delete(clean, np.arange(35 * RATE, 35 * RATE + 40)), clean)


def test_pairs_of_other_rates_and_lengths_are_aligned_and_a_mismatch_is_reported():
    rows = make_speech_rows()
    clean = soundfile.read(rows[0][1])[0]
    write_audio(rows[0][0], soxr.resample(np.concatenate([np.zeros(800), clean, np.zeros(4000)]), RATE, 48_000), 48_000)
    store = load_speech_store(write_pairs(rows))
    errors = [
        np.abs(store.get_audio(utterance) - store.get_audio(utterance, clean=True)).mean()
        for utterance in store.utterances
    ]
    assert min(errors) < 0.003
    assert store.notes == ["Pairs that were time-aligned, or trimmed to their common length: 1."]
    write_audio(rows[3][1], np.random.default_rng(0).normal(0, 0.1, RATE), RATE)
    with pytest.raises(SemibreveError, match=r"pairs.csv:5: noisy/3.wav: it does not match its clean file"):
        load_speech_store("pairs.csv")


def test_a_generated_split_has_disjoint_speakers_and_clean_files():
    rows = [row[:4] for row in make_speech_rows(24)]
    write_audio("again.wav", soundfile.read(rows[0][1])[0] * 0.5, RATE)
    store = load_speech_store(write_pairs([*rows, ["again.wav", *rows[0][1:3], "other"]], "noisy,clean,text,speaker"))
    partitions_by_speaker = {
        utterance.speaker: {other.partition for other in store.utterances if other.speaker == utterance.speaker}
        for utterance in store.utterances
    }
    assert {len(partitions) for partitions in partitions_by_speaker.values()} == {1}
    assert set.union(*partitions_by_speaker.values()) == {Partition.TRAIN, Partition.VALIDATION, Partition.TEST}
    assert partitions_by_speaker["other"] == partitions_by_speaker["s0"]


def test_duplicate_speech_in_train_and_test_is_rejected():
    rows = make_speech_rows()
    write_audio("again.wav", soundfile.read(rows[0][1])[0] * 0.5, RATE)
    with pytest.raises(SemibreveError, match="Data leakage: these duplicate utterances"):
        load_speech_store(write_pairs([*rows, ["again.wav", *rows[0][1:3], "other", "test"]]))


def test_budgets_nest_and_a_teacher_has_no_more_labels_than_its_student():
    write_pairs()
    small_set, large_set = (
        set(Split.load(prepare_speech_run("ctc", labels=labels).split_path).labelled) for labels in ("25%", "50%")
    )
    assert (len(small_set), len(large_set), small_set < large_set) == (3, 6, True)
    assert str(plan_speech_run("teacher_student", labels="25%").teachers["teacher"].labels) == "25%"
    with pytest.raises(SemibreveError, match="no classes"):
        plan_speech_run("ctc", labels="4/class")


def test_a_method_is_rejected_on_a_dataset_without_its_required_capability():
    write_pairs([row[:1] + row[2:] for row in make_speech_rows()], "noisy,text,speaker,split")
    with pytest.raises(SemibreveError, match="needs the clean signal"):
        plan_speech_run("mimic")
    with pytest.raises(SemibreveError, match="needs noisy speech, which esc10 lacks"):
        plan_run("esc10", "spectral")
    with pytest.raises(SemibreveError, match="needs clips with classes, which voicebank lacks"):
        plan_run("voicebank", "fixmatch")


def test_inspect_shows_a_speech_manifest():
    assert "Train 12 0 6 12 12 0 0" in " ".join(run_semibreve("inspect", write_pairs(), "--speech").stdout.split())


def test_corpus_splits_have_disjoint_speakers_and_noises(real_data):
    reading_dataset, enhancement_dataset = (open_dataset(name) for name in ("speechocean762", "noisy_speech"))
    test_speech = [clip.speech for clip in reading_dataset.clip_index.clips if clip.split == "test"]
    assert (
        sum(speech.is_misread for speech in test_speech),
        sum(speech.is_misread and speech.is_child for speech in test_speech),
    ) == (442, 121)
    assert sum(speech.is_child for speech in test_speech) == 1280
    is_opus = reading_dataset.clip_index.clips[0].path.suffix == ".opus"
    assert (reading_dataset.verification, enhancement_dataset.verification) == ("lossy", "lossy") or not is_opus
    for dataset in (reading_dataset, enhancement_dataset):
        # An ESC-10 clip's name gives the recording that it was cut from.
        sources = {(clip.group or clip.path.stem.split("-")[1], clip.split) for clip in dataset.clip_index.clips}
        assert len(sources) == len(dict(sources))
        assert {split for _, split in sources} == {"train", "validation", "test"}


def test_an_incomplete_copy_of_voicebank_is_rejected(real_data):
    if (real_data / "voicebank/noisy_trainset_28spk_wav").exists():
        pytest.skip("This copy is complete")
    with pytest.raises(SemibreveError, match="split test has 44 clips, not 824"):
        open_dataset("voicebank")


def test_voicebanks_six_archives_are_extracted_into_one_directory():
    rows = make_speech_rows(3)
    members = {}
    for row, (subset, name) in zip(
        rows, [("testset", "p232_1"), *[("trainset_28spk", f"p22{digit}_1") for digit in (6, 7)]], strict=True
    ):
        files = {f"noisy_{subset}_wav/{name}.wav": row[0], f"clean_{subset}_wav/{name}.wav": row[1]}
        members |= {member: Path(path).read_bytes() for member, path in files.items()}
        members[f"{subset}_txt/{name}.txt"] = f"{row[2]}.\n".encode()
    with ExitStack() as servers:
        urls = []
        for directory in {member.partition("/")[0] for member in members}:
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for member in filter(lambda member: member.startswith(directory), members):
                    archive.writestr(member, members[member])
            urls.append(servers.enter_context(serve_bytes(buffer.getvalue())).url)
        Path("datasets").mkdir()
        Path("datasets/small.py").write_text(
            "from semibreve import Archive\nfrom .voicebank import VoiceBank\nclass Small(VoiceBank):\n"
            f"    archive = list(map(Archive, {urls!r}))\n    sizes = {{'train': 2, 'test': 1}}\n"
        )
        fetch_corpus("small")
    dataset = open_dataset("small")
    assert dataset.verification == "official"
    assert sorted((clip.split, len(clip.speech.words)) for clip in dataset.clip_index.clips) == [
        ("test", 3),
        ("train", 3),
        ("validation", 3),
    ]


def test_free_form_ages_and_verdicts_are_parsed():
    ages = {"7": True, "17,5": True, "7 years 6 months": True, "18.0": False, "3.0E+01": False, "NA": None, "": None}
    header = "noisy,clean,text,speaker,split,verdict,age"
    rows = [
        [*row, "n/a", f'"{age}"' if "," in age else age] for row, age in zip(make_speech_rows(7), ages, strict=True)
    ]
    clips = read_speech_manifest(Path(write_pairs(rows, header)))
    assert [(clip.speech.is_child, clip.speech.is_misread) for clip in clips] == [
        (is_child, None) for is_child in ages.values()
    ]
    for age in ("30 months", "2019", "about 7"):
        with pytest.raises(SemibreveError, match=r"pairs.csv:2: the age .* is not in years"):
            read_speech_manifest(Path(write_pairs([[*rows[0][:-1], age]], header)))
