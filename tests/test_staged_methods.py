"""The bundled staged methods against worked values."""

import copy
from math import exp, log, sqrt

import pytest
import torch
from torch import nn

from helpers import are_weights_equal, prepare_run
from semibreve import Batch, PoolPass, Task, pipeline
from semibreve.core.plugins import load_plugin
from semibreve.execution.runner import build_trainer
from semibreve.planning.method_spec import read_method
from semibreve.tracks.tagging.networks import NetworkConfig
from semibreve.training.rng import RandomStreams

LABELLED = [[0.8, 0.2], [0.4, 0.6]]
STRONG = [[0.6, 0.4], [0.3, 0.7]]
SUPERVISED_LOSS = -(log(0.8) + log(0.6)) / 2
FINAL_PROGRESS = torch.tensor(1.0)


def load_module(name):
    return load_plugin("methods", read_method(name).sources)


def make_method(name, pool_size, **settings):
    """Its network and its teacher return their inputs as logits."""
    config = NetworkConfig("small_cnn", 2, 0, 1, False)
    task = Task(config, RandomStreams(1, 0), torch.tensor([0.5, 0.5]), pool_size, 0.0, steps=100)
    task.network = task.teacher = nn.Identity
    return getattr(load_module(name), read_method(name).class_name)(task, **settings)


def compute_losses(method, pool_index):
    labels = torch.tensor([0, 1])
    labelled, strong = torch.tensor([LABELLED, STRONG]).log()
    batch = Batch((labelled,), labels, labels, (strong,), torch.tensor(pool_index))
    return {name: loss.item() for name, loss in method.loss(batch, FINAL_PROGRESS).items()}


def test_noisy_student_learns_soft_confident_teacher_labels_and_known_labels():
    method = make_method("noisy_student", 3, threshold=0.7, weight=2.0)
    outputs = method.predict_pool(torch.tensor([[0.9, 0.1], [0.4, 0.6], [0.6, 0.4]]).log())
    method.before_round(PoolPass(outputs, torch.tensor([-1, -1, 1])), torch.tensor(0.0))
    soft_loss = -(0.9 * log(0.6) + 0.1 * log(0.4))
    # Entry 1 is below the threshold, and entry 2 is labelled.
    assert compute_losses(method, [0, 1]) == pytest.approx({"supervised": SUPERVISED_LOSS, "pseudo_label": soft_loss})
    assert compute_losses(method, [0, 2])["pseudo_label"] == pytest.approx(soft_loss - log(0.7))


def test_label_propagation_builds_a_symmetric_normalised_graph():
    module = load_module("label_propagation")
    module.SIMILARITY_CHUNK_ROWS = 2
    # Nodes 0 and 1 select each other, at cosine 0.8. Node 2 selects node 1, at cosine 0.6.
    graph = module.build_graph(torch.tensor([[2, 0], [0.8, 0.6], [0, 3]]), 1, 3).to_dense()
    mutual, single = 2 * 0.8**3, 0.6**3
    first, second = sqrt(mutual / (mutual + single)), sqrt(single / (mutual + single))
    assert graph.flatten().tolist() == pytest.approx([0, first, 0, first, 0, second, 0, second, 0])


def test_label_propagation_solves_the_diffusion_system():
    module = load_module("label_propagation")
    graph = module.build_graph(torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), 3, 3)
    # The last class has no labelled node.
    seeds = torch.eye(12, 3, dtype=torch.float64) * torch.tensor([1, 1, 0])
    expected = torch.linalg.solve(torch.eye(12) - 0.99 * graph.to_dense(), seeds)
    torch.testing.assert_close(module.diffuse_labels(graph, seeds, 0.99), expected)


def test_label_propagation_weights_by_certainty_and_class_size():
    method = make_method("label_propagation", 5, neighbours=1, alpha=0.5, exponent=1.0, rounds=8)
    # Rows 1 and 2 are labelled, and row 0 lies between them. Rows 3 and 4 are joined to each other only.
    embeddings = torch.tensor([[0.8, 0.6, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]])
    pool = PoolPass(embeddings, torch.tensor([-1, 0, 1, -1, -1]))
    method.before_round(pool, torch.tensor(0.2))
    assert not method.weights.any()
    method.before_round(pool, FINAL_PROGRESS)
    # Row 0's edges weigh 1.6 and 0.6, and its scores are proportional to the normalised edges a and b.
    a, b = sqrt(1.6 / 2.2), sqrt(0.6 / 2.2)

    def compute_certainty(first_score, second_score):
        p = first_score / (first_score + second_score)
        return 1 + (p * log(p) + (1 - p) * log(1 - p)) / log(2)

    # With alpha = 0.5, row 1's scores are 1 + a^2 / 3 and ab / 3.
    row_1_certainty = compute_certainty(1 + a * a / 3, a * b / 3)
    row_2_certainty = compute_certainty(1 + b * b / 3, a * b / 3)
    certainty = compute_certainty(a, b) / max(row_1_certainty, row_2_certainty)
    assert method.round_steps == 13
    assert method.pseudo_labels.tolist() == [0, 0, 1, 0, 0]
    assert method.weights.tolist() == pytest.approx([certainty * 2.5 / 4, 2.5 / 4, 2.5, 0, 0], abs=1e-6)
    expected_loss = -(certainty * 2.5 / 4 * log(0.6) + 2.5 * log(0.7)) / 2
    assert compute_losses(method, [0, 2]) == pytest.approx(
        {"supervised": SUPERVISED_LOSS, "pseudo_label": expected_loss}
    )


def test_nt_xent_contrasts_each_view_with_all_other_views():
    embeddings = torch.tensor([[1, 0], [0, 1], [0.8, 0.6], [0, 1]])
    # For each row, its cosine with its own clip's other view, and then with the other clip's two views.
    cosines = [(0.8, 0, 0), (1, 0, 0.6), (0.8, 0.6, 0.6), (1, 0, 0.6)]
    expected = sum(log(sum(exp(cosine / 0.5) for cosine in row)) - row[0] / 0.5 for row in cosines) / 4
    assert load_module("simclr").compute_nt_xent(embeddings, 0.5).item() == pytest.approx(expected)


def test_simclr_finetune_starts_from_an_encoder_that_no_label_has_trained(tones):
    run = prepare_run(method="simclr_finetune", temperature=0.5, encoder_rate=0.1)
    pretraining_run = run.teachers["pretrained"]
    assert pretraining_run.config.method_settings == {"temperature": 0.5}
    _, pretrainer = build_trainer(pretraining_run)
    initial_classifier = copy.deepcopy(pretrainer.method.network.classifier.state_dict())
    pretrainer.method.loss(pretrainer.batch_source.get_batch(0), FINAL_PROGRESS)["probe"].backward()
    assert all(parameter.grad is None for parameter in pretrainer.method.network.encoder.parameters())
    pipeline.train_run(pretraining_run)
    pretrainer.method.load_state_dict(torch.load(pretraining_run.directory / "weights.pt", weights_only=True))
    _, trainer = build_trainer(run)
    network = trainer.method.network
    assert are_weights_equal(network.encoder.state_dict(), pretrainer.method.network.encoder.state_dict())
    assert are_weights_equal(network.classifier.state_dict(), initial_classifier)
    assert [(len(group.parameters), group.learning_rate_scale) for group in trainer.optimizer.groups] == [
        (len(list(network.encoder.parameters())), 0.1),
        (2, 1),
    ]
