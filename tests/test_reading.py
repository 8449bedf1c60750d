"""The reading track: its networks, losses, decoding, streaming and word detection."""

import json
import math
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from speech_helpers import (
    BRIEF,
    RATE,
    make_speech_rows,
    plan_speech_run,
    prepare_speech_run,
    synthesize_speech,
    train_speech_run,
    write_pairs,
)
from torch.nn import functional

import semibreve as api
from helpers import are_weights_equal, read_records, run_semibreve, train_and_load_weights, write_audio, write_suite
from semibreve import SemibreveError, Utterances
from semibreve.execution.runner import build_trainer
from semibreve.features.speech_store import Utterance
from semibreve.nn.gru import make_reversal_indices, run_bidirectional
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.tracks.detection.experiment import AlignedUtterance
from semibreve.tracks.reading.stream import StreamingRecogniser
from semibreve.tracks.reading.verification import choose_threshold, compute_misread_score
from semibreve.tracks.speech import logmel
from semibreve.tracks.speech.batches import compute_features, compute_log_probs
from semibreve.tracks.speech.decoding import (
    align_phones,
    compute_phone_scores,
    compute_prefix_log_likelihoods,
    greedy_decode,
)
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.tracks.speech.recogniser import Recogniser, RecogniserConfig
from semibreve.tracks.speech.scoring import compute_roc_auc, evaluate_with_jackknife

SMALL_NETWORK = {"gru_layers": 1, "width": 48, "direction_width": 24, "dropout": 0}


def make_recogniser(kind):
    torch.manual_seed(0)
    recogniser = Recogniser(RecogniserConfig(kind, 2, 16, 4, 0.1))
    recogniser(torch.randn(4, 50, 40))
    return recogniser.eval()


def run_streaming(recogniser, samples, chunk_size):
    stream = StreamingRecogniser(recogniser)
    return np.concatenate(
        [
            *(stream.feed(samples[start : start + chunk_size]) for start in range(0, len(samples), chunk_size)),
            stream.finish(),
        ]
    )


@given(st.integers(50, 9000), st.integers(160, 9000))
def test_streaming_matches_offline_inference(chunk_size, length):
    samples = synthesize_speech("see no")[:length]
    recogniser = make_recogniser("unigru")
    np.testing.assert_allclose(
        run_streaming(recogniser, samples, chunk_size),
        compute_log_probs(recogniser, [compute_features(samples)])[0],
        atol=2e-4,
    )


def test_features_are_differentiable_after_streaming():
    logmel._get_window_and_filterbank.cache_clear()
    run_streaming(make_recogniser("unigru"), synthesize_speech("see"), 1600)
    samples = torch.randn(1600, requires_grad=True)
    assert torch.autograd.grad(logmel.compute_log_mel(samples).sum(), samples)[0].any()


@given(st.integers(1, 20))
def test_unigru_is_causal(frame_count):
    samples = synthesize_speech("see no may")
    changed = np.concatenate([samples[: 640 * frame_count], np.random.default_rng(0).normal(size=5000)])
    original, modified = (
        compute_log_probs(make_recogniser("unigru"), [compute_features(signal)])[0] for signal in (samples, changed)
    )
    np.testing.assert_allclose(original[:frame_count], modified[:frame_count], atol=1e-4)
    assert np.abs(original[frame_count] - modified[frame_count]).max() > 1e-2
    assert len(StreamingRecogniser(make_recogniser("unigru")).feed(samples[: 640 * frame_count])) == frame_count


@pytest.mark.parametrize("kind", ["unigru", "bigru", "perceptual"])
def test_outputs_are_independent_of_padding_and_batch_order(kind):
    recogniser = make_recogniser(kind)
    features = [torch.randn(length, 40) for length in (37, 8, 90, 61)]
    for utterance_features, batched_output in zip(
        features, compute_log_probs(recogniser, features[::-1])[::-1], strict=True
    ):
        np.testing.assert_allclose(batched_output, recogniser(utterance_features.unsqueeze(0))[0].detach(), atol=1e-4)


def test_bidirectional_gru_matches_pytorch():
    torch.manual_seed(0)
    reference_gru = torch.nn.GRU(5, 4, bidirectional=True).double()
    grus = [torch.nn.GRU(5, 4).double() for _ in range(2)]
    parameters = [parameter for gru in grus for parameter in gru.parameters()]
    for parameter, source in zip(parameters, reference_gru.parameters(), strict=True):
        parameter.data.copy_(source)
    inputs = torch.randn(6, 3, 5, dtype=torch.float64, requires_grad=True)
    outputs = run_bidirectional(grus, inputs, make_reversal_indices(torch.tensor([6] * 3), 6)), reference_gru(inputs)[0]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad((output**3).sum(), [inputs, *weights])
        for output, weights in zip(outputs, [parameters, reference_gru.parameters()], strict=True)
    ]
    torch.testing.assert_close(*gradients)


def compute_ctc_log_likelihood(outputs, prompt):
    targets = torch.tensor(prompt, dtype=torch.long)
    return -functional.ctc_loss(torch.tensor(outputs), targets, (len(outputs),), (len(prompt),), reduction="sum").item()


@given(st.lists(st.integers(1, 3), min_size=1, max_size=40), st.integers(0, 99))
def test_phone_scores_match_ctc_likelihoods_of_substitutions_and_deletions(prompt, seed):
    outputs = (
        torch.randn(2 * len(prompt) + 2, 4, generator=torch.Generator().manual_seed(seed))
        .double()
        .log_softmax(1)
        .numpy()
    )
    alternatives = [
        [
            compute_ctc_log_likelihood(outputs, [*prompt[:position], *replacement, *prompt[position + 1 :]])
            for replacement in ([], [1], [2], [3])
        ]
        for position in range(len(prompt))
    ]
    expected = compute_ctc_log_likelihood(outputs, prompt) - np.logaddexp.reduce(alternatives, 1)
    np.testing.assert_allclose(compute_phone_scores(outputs, prompt), expected, atol=1e-6)
    assert compute_prefix_log_likelihoods(outputs, prompt)[-2] == pytest.approx(
        compute_ctc_log_likelihood(outputs, prompt[:-1])
    )


def test_forced_alignment_matches_exhaustive_path_enumeration():
    outputs = torch.randn(6, 3, generator=torch.Generator().manual_seed(3)).mul(3).double().log_softmax(1).numpy()
    prompt = [1, 1, 2]
    weights = np.zeros((3, 6))
    for path in product(range(3), repeat=6):
        if [phone for phone, _ in groupby(path) if phone] == prompt:
            starts = [frame for frame, phone in enumerate(path) if phone and (not frame or phone != path[frame - 1])]
            weights[range(3), starts] += math.exp(outputs[range(6), path].sum())
    np.testing.assert_allclose(align_phones(outputs, prompt), 0.04 * (weights.argmax(1) + 1))
    assert greedy_decode(np.eye(3)[[0, 1, 1, 0, 1, 2, 2]]) == prompt


def make_trainer(method, **settings):
    return build_trainer(
        prepare_fixture_run(read_method(method), BRIEF | SMALL_NETWORK | settings, SpeechFixture(clip_count=8))
    )[1]


def test_alignment_loss_matches_hand_computed_value():
    """Output frame energies are high, low, low in the first utterance, and low, high, padding in the second."""
    energy = torch.tensor([[9.0, 1, 2], [0, 4, 99]]).repeat_interleave(4, 1)
    blank = torch.tensor([[0.2, 0.9, 0.5], [0.6, 0.3, 0.01]])
    outputs = torch.stack([blank, (1 - blank) / 4, 3 * (1 - blank) / 4], 2).log()
    batch = Utterances(None, torch.tensor([12, 8]), energy, None, None, None)
    expected = -math.log(0.8 * 0.9 * 0.5 * 0.6 * 0.7) / 5
    assert make_trainer("ctc").method.task.alignment_loss(outputs, batch).item() == pytest.approx(expected)


def test_teacher_student_loss_matches_hand_computed_value():
    """The utterances have five and six output frames, so the first utterance's sixth frame is padding."""
    trainer = make_trainer("teacher_student", weight=3)
    student = torch.tensor([0.5, 0.5]).repeat(2, 6, 1)
    teacher = torch.tensor([0.9, 0.1]).repeat(2, 6, 1)
    teacher[0, 5] = torch.tensor([0.01, 0.99])
    teacher[1, 0] = 0.5
    trainer.method.network.forward = lambda *_: student.log()
    trainer.method.teacher.forward = lambda *_: teacher.log()
    batch = Utterances(None, torch.tensor([4, 8]), None, torch.ones(2, 1, dtype=torch.long), torch.tensor([1, 1]), None)
    losses = trainer.method.loss(batch, trainer.progress)
    assert losses["teacher"].item() == pytest.approx(3 * 10 / 11 * (0.9 * math.log(1.8) + 0.1 * math.log(0.2)))
    # One phone in n frames has n(n + 1)/2 paths.
    assert losses["ctc"].item() == pytest.approx(-math.log(15 / 2**5 * 21 / 2**6) / 2)


def test_reversed_teacher_student_records_both_dependencies():
    write_pairs()
    run = train_speech_run("reversed_teacher_student", teacher_alignment=0.5, **SMALL_NETWORK)
    chain = [(dependency.config.method.name, dependency.config.method_changes) for dependency in run.get_dependencies()]
    assert chain == [
        ("ctc", {}),
        ("teacher_student", {"network": "bigru", "teacher_network": "unigru", "alignment": 0.5}),
    ]
    assert run.get_dependencies()[0].key == plan_speech_run("ctc", **SMALL_NETWORK).key
    teachers = json.loads((run.directory / "result.json").read_text())["teachers"]
    assert [teacher["key"] for teacher in teachers] == [dependency.key for dependency in run.get_dependencies()]


def test_cyclic_teacher_dependency_is_rejected():
    Path("methods").mkdir()
    Path("methods/cyclic.py").write_text(
        "from methods.ctc import CTC\nclass Cyclic(CTC):\n    teachers = {'teacher': {'method': 'cyclic'}}\n"
    )
    write_pairs()
    with pytest.raises(SemibreveError, match="lead back to itself"):
        api.train("pairs.csv", "cyclic")


def test_test_utterances_change_neither_the_weights_nor_the_threshold():
    rows = make_speech_rows()
    results = []
    for seed in (100, 200):
        write_audio(rows[7][1], samples := synthesize_speech(rows[7][2], seed), RATE)
        write_audio(rows[7][0], samples / 2, RATE)
        write_pairs(rows)
        results.append(
            (
                train_and_load_weights(run := prepare_speech_run("ctc", **SMALL_NETWORK)),
                api.load(run.directory).threshold,
            )
        )
    assert are_weights_equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_threshold_separates_classes_or_falls_back_to_a_quantile():
    misread_scores = np.arange(100.0)
    assert 74 < choose_threshold(misread_scores, (misread_scores >= 80).astype(float)) < 82
    assert choose_threshold(misread_scores, np.full(100, math.nan)) == pytest.approx(89.1)


def test_misread_score_detects_substitution_deletion_and_insertion():
    def score_reading(spoken_phones):
        frames = [frame for phone in spoken_phones for frame in (phone, 0)]
        outputs = np.log(np.where(np.arange(40) == np.array(frames)[:, None], 0.961, 0.001))
        return compute_misread_score(outputs, [3, 7, 5], compute_phone_scores(outputs, [3, 7, 5]))

    assert score_reading([3, 7, 5]) == pytest.approx(-8 * math.log(0.961), abs=0.05)  # Other paths add probability.
    assert min(score_reading([3, 9, 5]), score_reading([3, 5]), score_reading([3, 7, 11, 12, 5])) > 5


def test_auc_and_jackknife_match_reference_formulas():
    generator = np.random.default_rng(0)
    scores = generator.integers(0, 9, 20).astype(float)
    targets = np.arange(20) < 8
    assert compute_roc_auc(scores, targets) == pytest.approx(mannwhitneyu(scores[:8], scores[8:]).statistic / 96)
    utterances = [
        Utterance(index, 0, f"{index // 2}", 0, 0, False, 0, [], [], [], None, None, False) for index in range(20)
    ]
    evaluation = evaluate_with_jackknife(lambda mask: {"mean": scores[mask].mean()}, utterances)
    assert evaluation.parts["mean"] == pytest.approx(scores.reshape(10, 2).mean(1), abs=1e-3)


def test_trained_recogniser_detects_misreading_offline_streaming_and_in_the_cli():
    write_pairs(make_speech_rows(64))
    run = train_speech_run("ctc_align", **SMALL_NETWORK, steps=200, batch_size=8, learning_rate=0.01, augment=False)
    assert json.loads((run.directory / "result.json").read_text())["metrics"]["per"] < 0.1
    model = api.load(run.directory)
    samples = synthesize_speech("see may no", 999)
    model.threshold = 0.7
    correct, misread = (model.predict(samples, RATE, prompt=prompt) for prompt in ("See, MAY... no!", "see saw no"))
    assert (correct.is_misread, misread.is_misread, correct.heard) == (False, True, ["S", "IY", "M", "EY", "N", "OW"])
    assert min(misread.words, key=lambda word: word.score).word == "saw"
    assert min(word.score for word in correct.words) > 0.5
    assert [word.start for word in correct.words] == pytest.approx([0.25, 0.5, 0.75], abs=0.13)
    assert model.predict(samples[:10], RATE, prompt="see may no " * 3).is_misread

    resampled = soxr.resample(samples, RATE, 44_100).astype(np.float32)
    stream = model.listen("see may no", 44_100)
    decoded_phones = []
    word_counts = []
    for start in range(0, len(resampled), 1000):
        decoded_phones += stream.feed(resampled[start : start + 1000])
        word_counts.append(len(stream.words()))
    offline = model.predict(resampled, 44_100, prompt="see may no")
    assert (decoded_phones, sorted(set(word_counts))) == (offline.heard, [0, 1, 2, 3])
    assert [word.score for word in stream.finish().words] == pytest.approx(
        [word.score for word in offline.words], abs=1e-3
    )

    write_audio("reading.wav", samples, RATE)
    header, *rows = run_semibreve("predict", run.directory, "reading.wav", "--prompt", "see saw no").stdout.splitlines()
    assert header == "path,verdict,word,start,end,score"
    assert [row.split(",")[:3] for row in rows] == [["reading.wav", "misread", word] for word in ("see", "saw", "no")]
    assert (
        "'blorple'"
        in run_semibreve("predict", run.directory, "reading.wav", "--prompt", "see blorple", status=1).stderr
    )


def test_streaming_requires_a_unigru():
    write_pairs()
    with pytest.raises(SemibreveError, match="requires a model with network=unigru"):
        api.load(train_speech_run("ctc", network="bigru", **SMALL_NETWORK).directory).listen("see", RATE)


def test_detection_queries_are_balanced_and_correctly_labelled():
    write_pairs()
    experiment, _ = build_trainer(prepare_speech_run("word_detection"))
    alignments = experiment._align_utterances("test")
    questions = list(experiment._generate_queries(alignments))
    assert len(questions) == 2
    for index, _, words in questions:
        spoken_phones = set(map(tuple, alignments[index].utterance.phones))
        assert [word in spoken_phones for word in words] == [True] * 3 + [False] * 3


def test_attention_loss_targets_the_frames_of_the_queried_word():
    write_pairs()
    experiment, _ = build_trainer(prepare_speech_run("word_detection"))
    batch = experiment.get_batch(0)
    assert torch.equal(batch.spoken.any(2), batch.answers.bool())
    # Feature frames are 10 ms, and attention frames are 40 ms.
    alignment = AlignedUtterance(None, torch.zeros(300, 40), [((1, 2), 104, 114), ((3,), 114, 120), ((1, 2), 280, 290)])
    word_mask = alignment.make_word_mask(100, [(1, 2), (4,)])
    assert [np.flatnonzero(row).tolist() for row in word_mask] == [[1, 2, 3, 45, 46, 47], []]
    questions = api.Questions(None, torch.tensor([[[1, 2, 0], [4, 0, 0]]]), None, torch.tensor(word_mask).unsqueeze(0))
    attention = torch.full((1, 2, 3, 54), 1 / 54)
    attention[0, 0, 0] = functional.one_hot(torch.tensor(2), 54)
    assert experiment.task.attention_loss(attention, questions).item() == pytest.approx(math.log(54 / 6) / 2, abs=1e-4)


def test_reading_and_detection_runs_appear_on_the_leaderboard():
    rows = [[*row, "misread" if index > 12 else "correct", 8] for index, row in enumerate(make_speech_rows())]
    methods = ["ctc", {"method": "word_detection", "form": ["frozen", "scratch", "fine_tuned"]}]
    write_pairs(rows, "noisy,clean,text,speaker,split,verdict,age")
    write_suite(datasets=["pairs.csv"], methods=methods, labels=["100%"], set=BRIEF)
    run_semibreve("run", "suite.yaml")
    records = list(read_records().values())
    assert sorted(record["method"] for record in records) == ["ctc", "ctc", "ctc_align", *["word_detection"] * 4]
    ctc = next(record for record in records if (record["method"], record["recipe"]) == ("ctc", "quick"))
    assert ctc["metrics"]["f1_flag_all"] == ctc["metrics"]["children_f1_flag_all"] == pytest.approx(2 / 3)
    assert "picture" not in ctc
    index_html = Path("public/index.html").read_text()
    assert all(text in index_html for text in ["Word detection: pairs", "form=fine_tuned", "F1 against delay"])


# If a code change alters these losses, increment the recipe's protocol and record the new values under that number.
GOLDEN_LOSSES = {
    ("mimic", 1): 0.473,
    ("ctc_align", 1): 5.2,
    ("word_detection", 1): 2.907,
}


@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in GOLDEN_LOSSES))
def test_golden_losses(name):
    run = prepare_fixture_run(read_method(name), BRIEF | {"steps": 3, "device": "cpu"}, SpeechFixture(clip_count=8))
    trainer = build_trainer(run)[1]
    trainer.train_until(lambda: False)
    assert sum(trainer.curve[-1]["losses"].values()) == pytest.approx(
        GOLDEN_LOSSES[name, run.config.recipe.protocol], rel=0.005
    )
