"""Each method's loss terms against a NumPy reference, on a network whose logits are its input."""

import sys
from math import exp, log
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn

from semibreve import Batch, PoolPass, Task, add_noise, freeze_running_statistics, mixup
from semibreve.core.plugins import load_plugin
from semibreve.planning.method_spec import read_method
from semibreve.tracks.tagging.networks import Network, NetworkConfig
from semibreve.training.method import accumulate_gradients
from semibreve.training.rng import RandomStreams

# Each view is given as the probabilities that the network predicts for it.
LABELLED = np.array([[0.8, 0.2], [0.4, 0.6]])
WEAK = np.array([[0.9, 0.1], [0.4, 0.6]])
STRONG = np.array([[0.6, 0.4], [0.3, 0.7]])
SECOND_STRONG = np.array([[0.7, 0.3], [0.2, 0.8]])
LABELS = np.array([0, 1])
SUPERVISED_LOSS = -(log(0.8) + log(0.6)) / 2
# The mean over the labelled views (WEAK, LABELLED).
TWO_VIEW_SUPERVISED_LOSS = (SUPERVISED_LOSS - (log(0.9) + log(0.6)) / 2) / 2
FINAL_PROGRESS = torch.tensor(1.0)


class ScalingNetwork(nn.Module):
    """Its logits are `gain` times its input."""

    width = 2

    def __init__(self, gain):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain))
        self.classifier = nn.Identity()

    def embed(self, inputs):
        return self.gain * inputs.flatten(1)

    def forward(self, inputs):
        return self.embed(inputs)


class RecordingNetwork(ScalingNetwork):
    """Records the batch size of each forward pass that updates its batch norm running statistics."""

    def __init__(self, gain):
        super().__init__(gain)
        self.norm = nn.BatchNorm1d(2)
        self.batch_sizes = []

    def embed(self, inputs):
        previous_mean = self.norm.running_mean.clone()
        self.norm(inputs.detach().flatten(1))
        if not torch.equal(previous_mean, self.norm.running_mean):
            self.batch_sizes.append(len(inputs))
        return super().embed(inputs)


class NormalisingHead(nn.Module):
    width = 2

    def forward(self, features):
        return nn.functional.normalize(features)


def make_method(name, gains=(1.0, 1.0), class_prior=(0.5, 0.5), pool_size=4, network_class=ScalingNetwork, **settings):
    network_config = NetworkConfig("small_cnn", 2, 0, 1, False)
    task = Task(network_config, RandomStreams(1, 0), torch.tensor(class_prior), pool_size, 0.0)
    task.network = (network_class(gain) for gain in gains).__next__
    method_spec = read_method(name)
    module = load_plugin("methods", method_spec.sources)
    module.ProjectionHead = lambda _: NormalisingHead()
    # Deterministic mixup: lambda is 0.75, and each clip's partner is the previous one.
    module.mixup = lambda x, y, *_: (0.75 * x + 0.25 * x.roll(1, 0), 0.75 * y + 0.25 * y.roll(1, 0))
    return getattr(module, method_spec.class_name)(task, **settings)


def make_views(view_probabilities):
    return tuple(torch.tensor(probabilities).log().float()[:, None] for probabilities in view_probabilities)


def make_batch(labelled=(LABELLED,), unlabelled=(WEAK, STRONG), pool_index=(0, 1)):
    labels = torch.tensor(LABELS)
    return Batch(make_views(labelled), labels, labels.clone(), make_views(unlabelled), torch.tensor(pool_index))


def compute_losses(method, batch=None, progress=FINAL_PROGRESS):
    return {name: loss.item() for name, loss in accumulate_gradients(method, batch or make_batch(), progress).items()}


def normalise_rows(weights):
    return weights / weights.sum(-1, keepdims=True)


def compute_cross_entropy(targets, probabilities):
    return -(targets * np.log(probabilities)).sum(-1)


def compute_entropy(probabilities):
    return compute_cross_entropy(probabilities, probabilities)


def compute_embeddings(probabilities):
    return np.log(probabilities) / np.linalg.norm(np.log(probabilities), axis=1, keepdims=True)


def compute_similarities(queries, keys, temperature):
    """The exponentiated cosine similarities between the embeddings of two views."""
    return np.exp(compute_embeddings(queries) @ compute_embeddings(keys).T / temperature)


def apply_mixup(probabilities, targets):
    mixed_probabilities = normalise_rows(probabilities**0.75 * np.roll(probabilities, 1, 0) ** 0.25)
    return mixed_probabilities, 0.75 * targets + 0.25 * np.roll(targets, 1, 0)


def align_distribution(probabilities):
    """Distribution alignment after one update of an EMA that starts uniform."""
    return normalise_rows(probabilities * 0.5 / (0.99 * 0.5 + 0.01 * probabilities.mean(0)))


def expect_losses(**losses):
    return approx({"supervised": SUPERVISED_LOSS} | losses, rel=2e-4, abs=1e-7)


def test_supervised():
    assert compute_losses(make_method("supervised")) == expect_losses()


def test_mean_teacher():
    method = make_method("mean_teacher", weight=2.0, ramp=0.5)
    batch = make_batch(labelled=(LABELLED, [[0.7, 0.3], [0.4, 0.6]]), unlabelled=(STRONG, WEAK))
    mse = (0.1**2 + 0 + 0.3**2 + 0.1**2) / 4
    assert compute_losses(method, batch, torch.tensor(0.25)) == expect_losses(consistency=2 * exp(-5 * 0.25) * mse)
    assert all(parameter.grad is None for parameter in method.teacher.parameters())


def test_mean_teacher_without_labelled_consistency():
    method = make_method("mean_teacher", labelled_consistency=False)
    batch = make_batch(labelled=(LABELLED, [[0.1, 0.9], [0.9, 0.1]]), unlabelled=(STRONG, WEAK))
    assert compute_losses(method, batch) == expect_losses(consistency=3 * (0.3**2 + 0.1**2) / 2)
    assert method.task.guesses[0].numpy() == approx(WEAK)


@pytest.mark.parametrize(("settings", "expected_gain"), [({}, 1.0), ({"scored_network": "student"}, 3.0)])
def test_mean_teacher_scores_the_teacher_by_default(settings, expected_gain):
    method = make_method("mean_teacher", **settings)
    method.network.gain.data.fill_(3.0)
    assert method(torch.ones(1, 1, 2)).tolist() == [[expected_gain, expected_gain]]


def test_the_teacher_is_a_cumulative_mean_and_then_an_ema():
    method = make_method("mean_teacher", decay=0.6)
    for gain, expected in [(2.0, 2.0), (4.0, 3.0), (8.0, 5.0), (0.0, 3.0)]:
        method.network.gain.data.fill_(gain)
        method.after_step()
        assert method.teacher.network.gain.item() == approx(expected)


def test_add_noise_gives_the_requested_snr():
    clips = torch.full((2, 200, 64), -40.0) * torch.tensor([1.0, 0.1]).view(2, 1, 1)
    snr = clips.square().mean((1, 2)) / (add_noise(clips, 15) - clips).square().mean((1, 2))
    assert (10 * snr.log10()).tolist() == approx([15, 15], abs=0.3)


def compute_deep_co_training_losses(gain_1, gain_2):
    inputs_1, inputs_2 = np.vstack([LABELLED[0], WEAK]), np.vstack([LABELLED[1], WEAK])
    probabilities_1, probabilities_2 = normalise_rows(inputs_1**gain_1), normalise_rows(inputs_2**gain_2)

    def apply_fgsm(inputs, labels):
        return inputs * np.exp(np.where(np.eye(2)[labels], -0.1, 0.1))

    adversarial_1, adversarial_2 = apply_fgsm(inputs_1, [0, 0, 1]), apply_fgsm(inputs_2, [1, 0, 1])
    mean_entropy = (compute_entropy(probabilities_1) + compute_entropy(probabilities_2)) / 2
    js_divergence = compute_entropy((probabilities_1 + probabilities_2) / 2) - mean_entropy
    difference_1 = compute_cross_entropy(probabilities_1, normalise_rows(adversarial_1**gain_2)).mean()
    difference_2 = compute_cross_entropy(probabilities_2, normalise_rows(adversarial_2**gain_1)).mean()
    return {
        "supervised": -log(probabilities_1[0, 0]) - log(probabilities_2[0, 1]),
        "agreement": js_divergence[1:].mean(),
        "difference": 0.5 * (difference_1 + difference_2),
    }


def test_deep_co_training():
    method = make_method("deep_co_training", gains=(1.0, 2.0), attack_db=0.1)
    losses = compute_losses(method, make_batch(unlabelled=(WEAK,)))
    assert losses == expect_losses(**compute_deep_co_training_losses(1, 2))


def test_deep_co_training_backpropagates_through_its_targets():
    """A finite difference of the summed loss moves the targets too."""
    method = make_method("deep_co_training", gains=(1.0, 2.0), attack_db=0.1)
    compute_losses(method, make_batch(unlabelled=(WEAK,)))
    loss, *shifted_losses = (
        sum(compute_deep_co_training_losses(*gains).values()) for gains in [(1, 2), (1 + 1e-7, 2), (1, 2 + 1e-7)]
    )
    expected = [(shifted_loss - loss) / 1e-7 for shifted_loss in shifted_losses]
    assert [method.network.gain.grad.item(), method.partner.gain.grad.item()] == approx(expected, rel=2e-4)


def test_fixmatch():
    method = make_method("fixmatch", align=False, weight=2.0)
    assert compute_losses(method) == expect_losses(pseudo_label=2 * -log(0.6) / 2)


def test_distribution_alignment_moves_a_pseudo_label_towards_the_class_prior():
    # 0.4 * 0.95 against 0.6 * 0.05 gives the second clip a confident pseudo-label of class 0.
    method = make_method("fixmatch", class_prior=(0.95, 0.05))
    assert compute_losses(method) == expect_losses(pseudo_label=-(log(0.6) + log(0.3)) / 2)


@pytest.mark.parametrize(
    "name",
    [
        *("fixmatch", "uda", "flexmatch", "freematch", "softmatch", "mixmatch", "remixmatch"),
        *("refixmatch", "regmixmatch", "dash", "simpro"),
    ],
)
def test_pseudo_labels_are_detached(name):
    batch = make_batch()
    method = make_method(name)
    weak, strong = (view.requires_grad_() for view in batch.unlabelled)
    trains_on_weak_view = name in {"mixmatch", "remixmatch"}
    if trains_on_weak_view:
        # The pseudo-labels are checked as the targets of mixup.
        module = sys.modules[type(method).__module__]
        module.mixup = lambda x, y, _: pytest.fail("the targets require a gradient") if y.requires_grad else (x, y)
    compute_losses(method, batch)
    assert strong.grad.any()
    assert (weak.grad is not None) == trains_on_weak_view


def test_pseudo_label():
    losses = compute_losses(make_method("pseudo_label"), make_batch(labelled=(WEAK, LABELLED), unlabelled=(WEAK,)))
    assert losses == expect_losses(supervised=TWO_VIEW_SUPERVISED_LOSS, pseudo_label=-log(0.9) / 2)


def test_pi_model():
    assert compute_losses(make_method("pi_model", weight=1.0)) == expect_losses(consistency=(0.3**2 + 0.1**2) / 2)


def test_vat():
    """With two classes, the adversarial direction is known up to its sign."""
    method = make_method("vat", radius_db=0.5, entropy_weight=1.0)
    losses = compute_losses(method, make_batch(labelled=(WEAK, LABELLED), unlabelled=(WEAK[:1],), pool_index=[0]))
    candidates = [normalise_rows(WEAK[0] * np.exp([sign * 0.5, -sign * 0.5])) for sign in (1, -1)]
    entropy = compute_entropy(WEAK[0])
    assert losses in [
        expect_losses(
            supervised=TWO_VIEW_SUPERVISED_LOSS,
            smoothness=compute_cross_entropy(WEAK[0], adversarial) - entropy,
            entropy=entropy,
        )
        for adversarial in candidates
    ]


def test_vat_perturbs_in_both_directions_equally_often():
    """A probe beyond the linear regime would favour one sign. Here, the ReLU is flat from 0.1 dB below the input."""
    torch.manual_seed(0)
    method = make_method("vat")
    method.network.forward = lambda inputs: inputs.flatten(1).relu()
    inputs = torch.tensor([0.1, -5.0]).expand(400, 1, 2)
    adversarial = method.make_adversarial_examples(inputs, method.network(inputs).softmax(1))
    assert (adversarial - inputs)[:, 0, 0].sign().mean().abs() < 0.15


def test_mixmatch():
    pseudo_labels = normalise_rows(((WEAK + STRONG) / 2) ** 2)
    probabilities, targets = apply_mixup(
        np.vstack([LABELLED, WEAK, STRONG]), np.vstack([np.eye(2), pseudo_labels, pseudo_labels])
    )
    assert compute_losses(make_method("mixmatch", weight=3.0)) == expect_losses(
        supervised=compute_cross_entropy(targets[:2], probabilities[:2]).mean(),
        consistency=3 * ((probabilities[2:] - targets[2:]) ** 2).mean(),
    )


def test_remixmatch():
    method = make_method("remixmatch", reversal_weight=0.5)
    weak, strong = np.vstack([WEAK, WEAK]), np.vstack([STRONG, STRONG])
    pseudo_labels = normalise_rows(align_distribution(weak) ** 2)
    probabilities, targets = apply_mixup(
        np.vstack([LABELLED, strong, weak]), np.vstack([np.eye(2), pseudo_labels, pseudo_labels])
    )
    # Reversing one frame changes nothing. Reversing the bands swaps the two logits.
    features = np.log(np.vstack([STRONG, STRONG[:, ::-1]]))
    head = method.reversal_head
    reversal_logits = features @ head.weight.detach().numpy().T + head.bias.detach().numpy()
    assert compute_losses(method, make_batch(unlabelled=(weak, strong), pool_index=range(4))) == expect_losses(
        supervised=compute_cross_entropy(targets[:2], probabilities[:2]).mean(),
        mixed=1.5 * compute_cross_entropy(targets[2:], probabilities[2:]).mean(),
        unmixed=0.5 * compute_cross_entropy(pseudo_labels, strong).mean(),
        reversal=0.5 * compute_cross_entropy(np.eye(4), normalise_rows(np.exp(reversal_logits))).mean(),
    )


def test_remixmatch_has_no_pretext_task_by_default():
    method = make_method("remixmatch")
    assert set(compute_losses(method)) == {"supervised", "mixed", "unmixed"}
    assert all(parameter.grad is not None for parameter in method.parameters())


def test_masked_mixup_permutes_the_selected_clips_among_themselves():
    torch.manual_seed(0)
    mask = torch.arange(60) % 3 > 0
    _, targets = mixup(torch.eye(60), torch.eye(60), 5.0, mask)
    partner_weights = targets.fill_diagonal_(0)
    assert not partner_weights[:, ~mask].any()
    assert (partner_weights[mask] > 0).sum(0).max() == 1
    assert (partner_weights[mask] > 0).sum() > 30


def test_mixup_uses_one_lambda_of_at_least_half_for_inputs_and_targets():
    inputs, targets = mixup(torch.eye(50).unsqueeze(1), torch.eye(50), 0.75)
    assert torch.equal(inputs.squeeze(1), targets)
    assert targets.sum(1).tolist() == approx([1] * 50)
    assert 0.5 <= targets.diagonal().min() < 0.7


def test_uda():
    expected = compute_cross_entropy(normalise_rows(WEAK[0] ** 2.5), STRONG[0]) / 2
    assert compute_losses(make_method("uda")) == expect_losses(pseudo_label=expected)


def test_flexmatch():
    method = make_method("flexmatch", pool_size=2)
    # No clip has had a confident pseudo-label, so both thresholds are 0.
    assert compute_losses(method) == expect_losses(pseudo_label=-(log(0.6) + log(0.7)) / 2)
    # Class 0 now has the full threshold of 0.8, and class 1 still has 0.
    batch = make_batch(unlabelled=([[0.7, 0.3], [0.45, 0.55]], STRONG))
    assert compute_losses(method, batch) == expect_losses(pseudo_label=-log(0.7) / 2)
    method = make_method("flexmatch", pool_size=3)
    compute_losses(method)
    # With one confident clip and two unused, the threshold is 0.8 * 0.5 / (2 - 0.5).
    for confidence, expected_mask in [(0.26, False), (0.27, True)]:
        _, mask = method.guess(torch.tensor([[confidence, 0.0]]), make_batch(pool_index=[1]))
        assert mask.item() == expected_mask


def test_freematch():
    weak = np.array([[0.9, 0.1], [0.3, 0.7], [0.55, 0.45]])
    strong = np.vstack([STRONG, [0.5, 0.5]])
    method = make_method("freematch", decay=0.5, fairness_weight=1.0)
    losses = compute_losses(method, make_batch(unlabelled=(weak, strong), pool_index=range(3)))
    ema_probabilities = (0.5 + weak.mean(0)) / 2
    ema_histogram = (0.5 + np.array([2, 1]) / 3) / 2
    # The threshold of class 0 is (0.5 + 0.717) / 2, so the third clip is masked out.
    fairness = -compute_cross_entropy(
        normalise_rows(ema_probabilities / ema_histogram), normalise_rows(STRONG.mean(0) / 0.5)
    )
    assert losses == expect_losses(pseudo_label=-(log(0.6) + log(0.7)) / 3, fairness=fairness)


def test_regmixmatch():
    # Only the first unlabelled clip reaches `mix_threshold`, so the fourth row adds nothing to the mixed loss.
    method = make_method("regmixmatch", mix_threshold=0.8, mix_weight=3.0)
    module = sys.modules[type(method).__module__]
    module.mixup = Mock(wraps=module.mixup)
    probabilities, targets = apply_mixup(np.vstack([LABELLED, STRONG]), np.vstack([np.eye(2), np.eye(2)]))
    mixed_loss = compute_cross_entropy(targets, probabilities)[:3].sum() / 2
    assert compute_losses(method) == expect_losses(**compute_losses(make_method("freematch")), mixed=3 * mixed_loss)
    assert module.mixup.call_args.args[3].tolist() == [True, True, True, False]


def test_refixmatch():
    # The second clip is below the threshold. Sharpened, its (0.4, 0.6) is (4, 9) / 13.
    divergence = 4 / 13 * log(4 / 13 / 0.2) + 9 / 13 * log(9 / 13 / 0.8)
    method = make_method("refixmatch", align=False, weight=2.0)
    losses = compute_losses(method, make_batch(unlabelled=(WEAK, SECOND_STRONG)))
    assert losses == expect_losses(pseudo_label=2 * -log(0.7) / 2, low_confidence=2 * divergence / 2)


def test_defixmatch():
    # The first labelled clip is below the threshold. The second has the confident pseudo-label 0, and the label 1.
    batch = make_batch(labelled=([[0.6, 0.4], [0.8, 0.2]], LABELLED))
    assert compute_losses(make_method("defixmatch", align=False), batch) == expect_losses(
        supervised=(SUPERVISED_LOSS - (log(0.6) + log(0.2)) / 2) / 2,
        pseudo_label=0.5 * -log(0.6) / 2,
        debiasing=0.5 * log(0.4) / 2,
    )


def test_defixmatch_adds_no_gradient_if_the_pool_is_the_labelled_set():
    batch = make_batch(labelled=(WEAK, STRONG))
    methods = [make_method("defixmatch", class_prior=(0.95, 0.05), weight=weight) for weight in (0.0, 5.0)]
    _, losses = (compute_losses(method, batch) for method in methods)
    assert losses["pseudo_label"] == approx(-losses["debiasing"])
    assert losses["pseudo_label"] > 1
    assert methods[0].network.gain.grad.item() == approx(methods[1].network.gain.grad.item(), rel=1e-4)


def test_dash():
    method = make_method("dash", supervised_fraction=0.2, gamma=2.0, intervals=4, min_loss=0.12)
    assert compute_losses(method, progress=torch.tensor(0.1)) == expect_losses(pseudo_label=0)
    initial_threshold = 0.9 * log(2) + 0.1 * SUPERVISED_LOSS
    soft_labels = normalise_rows(WEAK**2)
    soft_losses = compute_cross_entropy(soft_labels, STRONG)
    # The weak views' losses are 0.13 and 0.64, and the thresholds are 0.66, 0.33, 0.17 and then `min_loss`.
    # Only as a hard label does the first clip's loss, 0.105, pass that.
    for progress, expected in [(0.25, soft_losses.mean()), (0.45, soft_losses[0] / 2), (0.85, -log(0.6) / 2)]:
        assert compute_losses(method, progress=torch.tensor(progress)) == expect_losses(pseudo_label=expected)
    thresholds = [method.update_threshold(torch.tensor(9.0), torch.tensor(progress)) for progress in (0.39, 0.41, 0.7)]
    assert thresholds == approx([initial_threshold, initial_threshold / 2, initial_threshold / 4])


def test_simpro():
    method = make_method("simpro", class_prior=(0.75, 0.25), decay=0.5)
    pool_prior, training_prior = np.array([0.5, 0.5]), np.array([0.75, 0.25])
    for _ in range(2):
        # In both steps, only the first clip reaches the threshold.
        pseudo_label = normalise_rows(WEAK[0] * pool_prior)
        assert compute_losses(method) == expect_losses(
            supervised=compute_cross_entropy(np.eye(2), normalise_rows(LABELLED * training_prior)).mean(),
            pseudo_label=compute_cross_entropy(pseudo_label, normalise_rows(STRONG[0] * training_prior)) / 2,
        )
        pool_prior = (pool_prior + (pseudo_label + pool_prior) / 2) / 2
        training_prior = (training_prior + (pseudo_label + 1) / 3) / 2
    assert method(make_batch().labelled[0]).softmax(1).detach().numpy() == approx(LABELLED)


def test_simpro_keeps_its_pool_prior_without_a_confident_clip():
    method = make_method("simpro", threshold=1.0, decay=0.0)
    assert compute_losses(method) == expect_losses(pseudo_label=0)
    assert method.pool_prior.value.tolist() == [0.5, 0.5]


def test_softmatch():
    confidence = normalise_rows(WEAK / WEAK.mean(0)).max(1)
    mask = np.exp(-(np.maximum(confidence.mean() - confidence, 0) ** 2) / (2 * confidence.var(ddof=1) / 4))
    assert mask[0] == 1 > mask[1]
    expected = (mask * -np.log([0.6, 0.7])).mean()
    assert compute_losses(make_method("softmatch", decay=0.0)) == expect_losses(pseudo_label=expected)


def test_adamatch():
    # The threshold is 0.9 times the labelled weak views' mean confidence of 0.85.
    batch = make_batch(labelled=([[0.9, 0.1], [0.2, 0.8]], LABELLED))
    assert compute_losses(make_method("adamatch"), batch) == expect_losses(
        supervised=(SUPERVISED_LOSS - (log(0.9) + log(0.8)) / 2) / 2, pseudo_label=-log(0.6) / 2
    )


def test_comatch():
    method = make_method("comatch", smoothing=0.2, graph_threshold=0.4, memory=4)
    method.align = nn.Identity()
    batch = make_batch(unlabelled=(WEAK, STRONG, SECOND_STRONG))
    compute_losses(method, batch)
    neighbour_weights = normalise_rows(compute_similarities(WEAK, np.vstack([WEAK, LABELLED]), 0.2))
    pseudo_labels = 0.8 * WEAK + 0.2 * neighbour_weights @ np.vstack([WEAK, np.eye(2)])
    edge_weight = pseudo_labels[0] @ pseudo_labels[1]
    assert edge_weight > 0.4
    pseudo_label_graph = normalise_rows(np.array([[1, edge_weight], [edge_weight, 1]]))
    embedding_graph = normalise_rows(compute_similarities(STRONG, SECOND_STRONG, 0.2))
    assert compute_losses(method, batch) == expect_losses(
        pseudo_label=compute_cross_entropy(pseudo_labels[0], STRONG[0]) / 2,
        graph=compute_cross_entropy(pseudo_label_graph, embedding_graph).mean(),
    )


def test_simmatch():
    semantic_weak = align_distribution(WEAK)
    instance_weak = normalise_rows(compute_similarities(WEAK, LABELLED, 0.1))
    instance_strong = normalise_rows(compute_similarities(STRONG, LABELLED, 0.1))
    pseudo_labels = 0.9 * semantic_weak + 0.1 * instance_weak
    assert compute_losses(make_method("simmatch")) == expect_losses(
        pseudo_label=compute_cross_entropy(pseudo_labels[0], STRONG[0]) / 2,
        instance=compute_cross_entropy(normalise_rows(instance_weak * semantic_weak), instance_strong).mean(),
    )


def test_balanced_match():
    method = make_method("balanced_match", pool_size=2, tilt=0.0, last_threshold=0.7, min_share=0.0, mixing=0.0)
    # An empty memory bank holds the class prior, so the confidences are 0.8² / (0.8² + 0.2²) = 0.94, and 0.65.
    losses = compute_losses(method, make_batch(unlabelled=(WEAK, STRONG, SECOND_STRONG)))
    similarities = [compute_similarities(view, WEAK, 0.15) for view in (STRONG, SECOND_STRONG)]
    matrices = [*similarities, *map(np.transpose, similarities)]
    contrastive = np.mean([compute_cross_entropy(np.eye(2), normalise_rows(matrix)) for matrix in matrices])
    assert losses == expect_losses(pseudo_label=-(log(0.6) + log(0.7)) / 4, contrastive=0.5 * 0.2 * contrastive)

    previous_rows = 0.75 * WEAK + 0.25 * 0.5
    compute_losses(method, make_batch(unlabelled=(STRONG, STRONG, SECOND_STRONG)))
    expected_rows = (0.75 * STRONG + 0.25 * previous_rows[::-1] + previous_rows) / 2
    assert method.guesses.rows.numpy() == approx(expected_rows, abs=1e-6)


def test_balanced_match_overwrites_a_slot_that_held_another_clip():
    method = make_method("balanced_match", pool_size=4, slots_per_class=1, smoothing=0.0)
    for view, pool_index in [(WEAK, (0, 1)), (STRONG, (0, 3))]:
        compute_losses(method, make_batch(unlabelled=(view, STRONG, STRONG), pool_index=pool_index))
    assert method.guesses.rows.numpy() == approx(np.array([(WEAK[0] + STRONG[0]) / 2, STRONG[1]]), abs=1e-6)


def test_balanced_match_mixes_the_targets_of_its_second_strong_view():
    method = make_method("balanced_match", pool_size=2, tilt=0.0, last_threshold=0.0)
    losses = compute_losses(method, make_batch(unlabelled=(WEAK, STRONG, SECOND_STRONG)))
    pseudo_labels = np.eye(2)[WEAK.argmax(1)]
    weights = np.array([[0.125], [0.375]])
    mixed = normalise_rows(SECOND_STRONG ** (1 - weights) * SECOND_STRONG[::-1] ** weights)
    mixed_loss = compute_cross_entropy((1 - weights) * pseudo_labels + weights * pseudo_labels[::-1], mixed).mean()
    assert losses["pseudo_label"] == approx((compute_cross_entropy(pseudo_labels, STRONG).mean() + mixed_loss) / 2)


def test_balanced_match_stores_the_label_of_a_labelled_clip():
    method = make_method("balanced_match", pool_size=2, smoothing=0.0)
    method.pool_labels[0] = 1
    compute_losses(method, make_batch(unlabelled=(WEAK, STRONG, STRONG)))
    assert method.guesses.rows.numpy() == approx(np.array([[0, 1], WEAK[1]]), abs=1e-6)


def make_balanced_match_with_duplicates(duplicate_count, distinct_count, **settings):
    """Its pool starts with `duplicate_count` near-duplicates, and every slot is written."""
    pool_size = duplicate_count + distinct_count
    method = make_method("balanced_match", pool_size=pool_size, **settings)
    signatures = torch.randn(pool_size, 32, generator=torch.Generator().manual_seed(0))
    signatures[:duplicate_count] = signatures[0] + 0.01 * signatures[:duplicate_count]
    method.before_round(PoolPass(signatures, method.pool_labels), FINAL_PROGRESS)
    slots = torch.arange(len(method.owners.rows))
    method.owners.write(slots, slots)
    return method


def test_balanced_match_groups_near_duplicates_across_search_chunks():
    method = make_balanced_match_with_duplicates(2100, 2100, slots_per_class=1050)
    assert method.groups.unique(return_counts=True)[1].sort().values.tolist() == [1] * 2100 + [2100]
    assert method.clip_weights[[0, -1]].tolist() == approx([1 / (1 + 2099 / 2), 1])


def test_balanced_match_counts_near_duplicates_as_one_neighbour():
    method = make_balanced_match_with_duplicates(20, 10)
    slots = torch.arange(30)
    method.embeddings.write(slots, torch.stack([1 - slots / 30, torch.zeros(30)], dim=1))
    method.guesses.write(slots, torch.eye(2)[(slots >= 20).long()])
    neighbour_mean = method.average_neighbours(torch.tensor([[1.0, 0.0]]), torch.tensor([29]))
    assert neighbour_mean[0].tolist() == approx([1 / 8, 7 / 8], abs=1e-5)


def test_balanced_match_counts_near_duplicates_once_in_a_classs_share():
    method = make_balanced_match_with_duplicates(20, 4, tilt=0.0, last_threshold=1.0, min_share=0.5)
    confidences = torch.tensor([0.9] * 20 + [0.8, 0.7, 0.65, 0.6])
    method.guesses.rows[:] = torch.stack([confidences, 1 - confidences], dim=1)
    _, mask = method.select_pseudo_labels(method.guesses.rows[19:], FINAL_PROGRESS)
    assert mask.tolist() == [True, True, True, False, False]


def test_balanced_match_takes_no_near_duplicate_as_a_negative():
    method = make_balanced_match_with_duplicates(2, 2, mixing=0.0)
    views = WEAK, STRONG, SECOND_STRONG
    assert compute_losses(method, make_batch(unlabelled=views, pool_index=(0, 1)))["contrastive"] == 0
    assert compute_losses(method, make_batch(unlabelled=views, pool_index=(0, 2)))["contrastive"] > 0


@pytest.mark.parametrize(("confidence", "adaptation", "expected"), [(0.6, 0.5, 0.5), (0.9, 0.5, 0.7), (0.9, 0.0, 0.5)])
def test_balanced_match_adapts_its_prior_to_the_imbalance_that_remains(confidence, adaptation, expected):
    method = make_method("balanced_match", adaptation=adaptation, tilt=2.0)
    method.guesses.rows[:] = torch.tensor([confidence, 1 - confidence])
    method.select_pseudo_labels(method.guesses.rows, FINAL_PROGRESS)
    assert method.shares.tolist() == approx([expected, 1 - expected], abs=1e-3)


@pytest.mark.parametrize(("confidence", "expected"), [(0.6, [0.5, 0.5]), (0.9, [0.9, 0.1])])
def test_balanced_match_balances_only_a_low_confidence_pool(confidence, expected):
    """At a confidence of 0.9, the bound lets the squared odds of 81 fall only by a factor of 3 x 3."""
    method = make_method("balanced_match")
    method.guesses.rows[:] = torch.tensor([confidence, 1 - confidence])
    scaled = np.array([confidence, 1 - confidence]) ** 2 * method.compute_class_scales().numpy()
    assert normalise_rows(scaled) == approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vat", [4]),
        ("mixmatch", [10]),
        ("remixmatch", [10]),
        ("adamatch", [14]),
        ("deep_co_training", [2, 3, 2, 3]),
    ],
)
def test_batch_sizes_of_the_passes_that_update_running_statistics(name, expected):
    """A batch has four labelled and three unlabelled clips."""
    torch.manual_seed(0)
    settings = {"reversal_weight": 0.5} if name == "remixmatch" else {}
    method = make_method(name, network_class=RecordingNetwork, **settings)
    labelled = tuple(torch.randn(4, 1, 2) for _ in method.views["labelled"])
    unlabelled = tuple(torch.randn(3, 1, 2) for _ in method.views["unlabelled"])
    labels = torch.tensor([0, 1, 0, 1])
    compute_losses(method, Batch(labelled, labels, labels, unlabelled, torch.arange(3)))
    assert method.network.batch_sizes == expected


@pytest.mark.parametrize(
    "make_network",
    [
        lambda: Network(NetworkConfig("small_cnn", 2, 0, 1, False)),
        lambda: Network(NetworkConfig("wide_resnet", 2, 0, 1, False)),
        lambda: nn.BatchNorm1d(16, momentum=None),
    ],
    ids=["small_cnn", "wide_resnet", "cumulative_average"],
)
def test_freeze_running_statistics_changes_only_the_buffer_updates(make_network):
    network = make_network()
    inputs = torch.randn(3, 16, 16) + 2
    initial_buffers = [buffer.clone() for buffer in network.buffers()]
    with freeze_running_statistics(network):
        outputs = network(inputs)
    assert all(map(torch.equal, initial_buffers, network.buffers(), strict=True))
    assert outputs.requires_grad
    assert torch.equal(outputs, network(inputs))
    assert not all(map(torch.equal, initial_buffers, network.buffers(), strict=True))
