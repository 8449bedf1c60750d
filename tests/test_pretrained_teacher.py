"""Distillation from a pretrained encoder's cached embeddings, in the reading track."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from speech_helpers import plan_speech_run, prepare_speech_run, synthesize_speech, write_pairs

import semibreve
from semibreve import SemibreveError, pipeline
from semibreve.data.splits.folds import Partition
from semibreve.execution.runner import build_trainer
from semibreve.features.speech_store import SpeechStore
from semibreve.planning.method_spec import read_method
from semibreve.tracks.reading.teacher_embeddings import TeacherEmbedder
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.tracks.speech.recogniser import STRIDE

transformers = pytest.importorskip("transformers")


@pytest.fixture
def teacher():
    """A wav2vec 2.0 model with three layers and random weights, saved in `teacher/`."""
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=16, conv_dim=[8] * 7
    )
    model = transformers.Wav2Vec2Model(config).eval()
    model.save_pretrained("teacher")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("teacher")
    write_pairs()
    return model


def build_fixture_trainer(**settings):
    settings = {"steps": 2, "batch_size": 4, "threads": 1, "gru_layers": 1, "width": 16} | settings
    return build_trainer(pipeline.prepare_fixture_run(read_method("pretrained_teacher"), settings, SpeechFixture()))


def test_embeddings_are_the_encoders_own_hidden_states_at_two_thirds_of_its_depth(teacher):
    encoder = plan_speech_run("pretrained_teacher", teacher_encoder="teacher").config.settings["teacher_encoder"]
    samples = synthesize_speech("see may no")[: 20 * 640]
    inputs = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt").input_values
    with torch.no_grad():
        hidden = teacher(inputs, output_hidden_states=True).hidden_states[2][0]
    embedder = TeacherEmbedder(encoder, bf16=False)
    assert embedder(samples)[0] == pytest.approx(torch.layer_norm(hidden[:2].mean(0), [16]).numpy(), abs=1e-4)
    embedder.max_chunk_frames = 8
    assert embedder(samples[:-100]).shape == (20, 16)


@pytest.mark.parametrize("fold", [1, None])
def test_only_training_speech_is_embedded_and_the_model_needs_no_encoder(teacher, fold):
    run = replace(prepare_speech_run("pretrained_teacher", teacher_encoder="teacher", batch_size=14), fold=fold)
    pipeline.prepare_and_train(run)
    utterances = SpeechStore.load(run.config.features_directory).utterances
    assert {(utterance.partition, utterance.embedding_shape[1]) for utterance in utterances} == {
        (Partition.TRAIN, 16),
        (Partition.VALIDATION, 0),
        (Partition.TEST, 0),
    }
    control = plan_speech_run("ctc", batch_size=14)
    assert run.config.table_key != control.config.table_key
    assert len(semibreve.load(run.directory).predict(synthesize_speech("see"), 16_000, prompt="see").words) == 1


def test_the_default_teacher_shares_the_controls_table_but_not_its_features():
    write_pairs()
    student, control, enhancer = (plan_speech_run(name).config for name in ("pretrained_teacher", "ctc", "spectral"))
    assert student.settings["teacher_encoder"].startswith("facebook/wav2vec2-base-960h@")
    assert student.comparison_key == control.comparison_key
    assert student.features_directory != control.features_directory == enhancer.features_directory


@pytest.mark.parametrize("step", range(4))
def test_embeddings_follow_the_trimmed_and_stretched_speech(step):
    """The fixture's embeddings are spectra, so their energy must rise and fall with that of the features."""
    experiment, _ = build_fixture_trainer()
    batch = experiment.get_batch(step)
    frame_count = int(batch.lengths.min()) // STRIDE
    energies = batch.energy[:, : frame_count * STRIDE].unflatten(1, (-1, STRIDE)).mean(2).flatten()
    levels = batch.embeddings[:, :frame_count].log().mean(2) + batch.embeddings[:, :frame_count].amax(2).log()
    correlations = {shift: np.corrcoef(energies, levels.flatten().roll(shift))[0, 1] for shift in range(-2, 3)}
    assert max(correlations, key=correlations.get) == 0


@pytest.mark.parametrize(("network", "expected_delay"), [("unigru", 2), ("bigru", 0)])
def test_a_streaming_student_predicts_the_embeddings_late(network, expected_delay):
    experiment, trainer = build_fixture_trainer(network=network, delay=2)
    method = trainer.method.eval()
    batch = experiment.get_batch(0)
    *_, hidden, _ = method.network.iterate_activations(batch.features, batch.lengths)
    predictions = method.head(hidden)
    predictions = predictions.index_select(1, torch.arange(hidden.shape[1]).roll(-expected_delay))
    batch = replace(batch, embeddings=predictions)
    # Only the first `expected_delay` frames have a target that differs from the prediction.
    max_loss = 2 * method.weight * expected_delay / hidden.shape[1]
    shifted_loss = method.loss(replace(batch, embeddings=predictions.roll(1, 1)), torch.zeros(()))["teacher"]
    assert method.loss(batch, torch.zeros(()))["teacher"] < min(max_loss + 1e-5, shifted_loss)


def test_the_method_requires_an_encoder():
    with pytest.raises(SemibreveError, match="requires a teacher_encoder"):
        build_fixture_trainer(teacher_encoder="none")
