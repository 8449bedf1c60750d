"""Sanity checks of a method plugin, from short runs on generated features."""

import ast
import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from semibreve.core.errors import SemibreveError
from semibreve.execution.hook_names import find_misspelt_hooks
from semibreve.execution.runner import build_trainer
from semibreve.planning.dependencies import get_referenced_settings
from semibreve.planning.method_spec import MethodSpec, read_method
from semibreve.planning.recipes import DEFAULT_RECIPE, read_recipe
from semibreve.planning.run_config import Run
from semibreve.tracks.base import Fixture
from semibreve.tracks.registry import TRACKS
from semibreve.training.method import accumulate_gradients, is_overridden, iterate_loss_terms
from semibreve.training.method_optimizers import find_optimizers, get_optimized_parameters
from semibreve.training.trainer import Trainer

REPEATED_STEP_COUNT = 8
PROBE_BATCH_COUNT = 3
TIMING_WARMUP_STEP_COUNT = 2
TIMING_STEP_COUNT = 6
COMMON_SETTINGS = {"averaging": 0, "device": "cpu"}
#: On multi-label logits these run without an error, and give a wrong loss.
SINGLE_LABEL_CALLS = {"softmax", "log_softmax", "cross_entropy", "entropy", "kl_divergence", "sharpen"}

#: Plans a run of a method with settings on a fixture, and prepares its features, split and teachers.
type RunPreparer = Callable[[MethodSpec, Mapping[str, object], Fixture], Run]


@dataclass(frozen=True)
class CheckResult:
    name: str
    verdict: Literal["ok", "note", "FAIL"]
    detail: str


def _train_to_step(trainer: Trainer, step: int) -> dict[str, Any]:
    """Train up to `step`, and return the trainer's state after a round trip through serialisation."""
    trainer.train_until(lambda: trainer.step >= step)
    buffer = io.BytesIO()
    torch.save(trainer.state_dict(), buffer)
    return dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))


def _are_weights_equal(expected_state: dict[str, Any], actual_state: dict[str, Any]) -> bool:
    return all(torch.equal(value, actual_state["method"][name]) for name, value in expected_state["method"].items())


def find_unused_settings(plugin: MethodSpec) -> list[str]:
    """Return the settings that `plugin` never reads, except to assign `self.<name>`, and no teacher references."""
    read_counts = Counter(name for teacher in plugin.teachers.values() for name in get_referenced_settings(teacher))
    for node in (node for text in plugin.sources.values() for node in ast.walk(ast.parse(text))):
        match node:
            case ast.Name(name, ast.Load()) | ast.Attribute(ast.Name("self"), name, ast.Load()):
                read_counts[name] += 1
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                read_counts[name] -= 1
    return [name for name in plugin.defaults if read_counts[name] <= 0]


class MethodChecker:
    """Trains the method `plugin` with `settings` on its track's fixture, and checks the trainer's states."""

    def __init__(
        self,
        plugin: MethodSpec,
        settings: Mapping[str, object],
        prepare_run: RunPreparer,
        *,
        is_multi_label: bool = False,
    ) -> None:
        self.plugin = plugin
        self.settings = settings
        self.prepare_run = prepare_run
        self.is_multi_label = is_multi_label
        if not (spec := TRACKS[plugin.track].select_variant(is_multi_label=is_multi_label).check):
            raise SemibreveError(f"The {plugin.track} track has no fixture to check a method on.")
        self.spec = spec
        # Before training, which a misspelt `loss` or `views` would stop with a less specific error.
        self.misspelt_hooks = find_misspelt_hooks(plugin)
        if self.misspelt_hooks:
            return
        self.trainer = self._build_trainer()
        self.step_count = self.trainer.schedule.steps
        if not self.step_count:
            return
        self.early_state = _train_to_step(self.trainer, REPEATED_STEP_COUNT)
        self.middle_state = _train_to_step(self.trainer, 2 * REPEATED_STEP_COUNT)
        self.late_state = _train_to_step(self.trainer, self.step_count - REPEATED_STEP_COUNT)
        self.final_state = _train_to_step(self.trainer, self.step_count)
        probe_steps = range(self.step_count, self.step_count + PROBE_BATCH_COUNT)
        self.batches = [self.trainer.batch_source.get_batch(step) for step in probe_steps]

    def _build_trainer(self) -> Trainer:
        settings = {**self.spec.settings, **COMMON_SETTINGS, **self.settings}
        return build_trainer(self.prepare_run(self.plugin, settings, self.spec.make_fixture()))[1]

    def _restore_state(self, state: dict[str, Any]) -> tuple[nn.Module, list[Tensor]]:
        """Return the method and its trainable parameters, with the weights of `state` and no gradients."""
        self.trainer.load_state_dict(state)
        self.trainer.method.zero_grad()
        method = self.trainer.method
        return method, [parameter for parameter in method.parameters() if parameter.requires_grad]

    def check_losses(self) -> CheckResult:
        """A NaN or Inf loss has already raised `DivergedError` during training."""
        curve = self.trainer.curve
        names = list(curve[-1]["losses"])
        if zero_names := [name for name in names if not any(point["losses"].get(name) for point in curve)]:
            return CheckResult("losses", "FAIL", f"always zero: {', '.join(zero_names)}")
        return CheckResult("losses", "ok", f"finite and non-zero: {', '.join(names)}")

    def check_settings(self) -> CheckResult:
        """Never a failure: static analysis misses reads through `getattr`."""
        if unused_names := find_unused_settings(self.plugin):
            detail = f"never read, so changing them would do nothing: {', '.join(unused_names)}"
            return CheckResult("settings", "note", detail)
        return CheckResult("settings", "ok", "every setting is read")

    def check_class_independence(self) -> CheckResult:
        """Never a failure: a softmax may also be over something else, such as a batch's embeddings."""
        for module, text in self.plugin.sources.items():
            for node in ast.walk(ast.parse(text)):
                if (
                    isinstance(node, ast.Call)
                    and (name := ast.unparse(node.func).rpartition(".")[2]) in SINGLE_LABEL_CALLS
                ):
                    detail = f"methods/{module}.py:{node.lineno}: {name} assumes one class per clip"
                    return CheckResult("classes", "note", detail)
        return CheckResult("classes", "ok", "no call assumes one class per clip")

    def check_gradients(self) -> CheckResult:
        """A masked term can be active only early in training, or only late, so both states are probed."""
        has_gradient: dict[str, bool] = {}
        used_parameter_ids: set[int] = set()
        for state in (self.final_state, self.middle_state):
            method, parameters = self._restore_state(state)
            for batch in self.batches:
                for loss_terms in iterate_loss_terms(self.trainer.method, batch, self.trainer.progress):
                    for name, term in loss_terms.items():
                        has_gradient.setdefault(name, False)
                        if not term.requires_grad:
                            continue
                        gradients = torch.autograd.grad(term, parameters, retain_graph=True, allow_unused=True)
                        for parameter, gradient in zip(parameters, gradients, strict=True):
                            if gradient is not None:
                                used_parameter_ids.add(id(parameter))
                                has_gradient[name] |= bool(gradient.any())
            if all(has_gradient.values()):
                break
        if constant_terms := [name for name in has_gradient if not has_gradient[name]]:
            return CheckResult("gradients", "FAIL", f"loss terms with no gradient: {', '.join(constant_terms)}")
        unused_names = [
            name
            for name, parameter in method.named_parameters()
            if parameter.requires_grad and id(parameter) not in used_parameter_ids
        ]
        if unused_names:
            detail = f"{len(unused_names)} parameters receive no gradient, such as {unused_names[0]}"
            return CheckResult("gradients", "note", detail)
        return CheckResult("gradients", "ok", "every loss term has a gradient, and every parameter receives one")

    def check_optimizers(self) -> CheckResult:
        """The trainer steps no parameter of the method's own optimizers, so the method must."""
        method = self.trainer.method
        names: dict[Tensor, str] = {parameter: name for name, parameter in method.named_parameters()}
        early_weights, final_weights = self.early_state["method"], self.final_state["method"]
        optimizers = find_optimizers(method)
        for path, optimizer in optimizers.items():
            own_names = [names[parameter] for parameter in get_optimized_parameters(optimizer) if parameter in names]
            if all(torch.equal(early_weights[name], final_weights[name]) for name in own_names):
                detail = f"{path} changes no parameter of the method. Call its step() in after_step()"
                return CheckResult("optimizers", "FAIL", detail)
        return CheckResult("optimizers", "ok", f"stepped by the method: {', '.join(optimizers)}")

    def _compute_gradient_with_frozen_batch_norm(self, batch: Any) -> Tensor:
        """Return the flattened gradient. With batch statistics, any clip in a forward pass would affect it."""
        method, parameters = self._restore_state(self.final_state)
        norms = [module for module in method.modules() if isinstance(module, nn.BatchNorm2d)]
        parents = [module for module in method.modules() if any(child in norms for child in module.children())]
        hooks = [
            module.register_forward_pre_hook(lambda module, _: setattr(module, "training", False)) for module in parents
        ]
        accumulate_gradients(self.trainer.method, batch, self.trainer.progress)
        for hook in hooks:
            hook.remove()
        method.train()
        return torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None])

    def check_unlabelled_clips(self) -> CheckResult:
        name = "unlabelled clips"
        if not self.plugin.uses_unlabelled:
            is_staged = self.plugin.teachers or is_overridden(self.trainer.method, "predict_pool")
            consequence = (
                "only a teacher or a pass over the pool uses them" if is_staged else "the method is supervised"
            )
            return CheckResult(name, "note", f"`views` requests none, so {consequence}")
        for batch, next_batch in pairwise(self.batches):
            swapped_batch = replace(batch, unlabelled=next_batch.unlabelled, pool_index=next_batch.pool_index)
            gradient, swapped_gradient = map(self._compute_gradient_with_frozen_batch_norm, (batch, swapped_batch))
            if (relative_change := float((gradient - swapped_gradient).norm() / gradient.norm())) > 1e-4:
                return CheckResult(name, "ok", f"replacing them changes the gradient by {relative_change:.1%}")
        return CheckResult(name, "FAIL", "replacing them does not change the gradient, so the loss ignores them")

    def check_repeatability(self) -> CheckResult:
        if _are_weights_equal(self.middle_state, _train_to_step(self._build_trainer(), 2 * REPEATED_STEP_COUNT)):
            return CheckResult("repeatability", "ok", "a second run gives identical weights")
        return CheckResult("repeatability", "FAIL", "a second run gives different weights. Use only torch's RNG")

    def check_resuming(self) -> CheckResult:
        for initial_state, expected_state in [
            (self.early_state, self.middle_state),
            (self.late_state, self.final_state),
        ]:
            trainer = self._build_trainer()
            trainer.load_state_dict(initial_state)
            if not _are_weights_equal(expected_state, _train_to_step(trainer, expected_state["step"])):
                detail = "a resumed run gives different weights. Keep all state in buffers or submodules"
                return CheckResult("resuming", "FAIL", detail)
        return CheckResult("resuming", "ok", "a resumed run gives identical weights")

    def measure_step_time(self, fixture: Fixture) -> CheckResult:
        """Compare with the control method at the recipe's batch and crop sizes, where Python overhead is small."""
        durations = []
        recipe_settings = {name: value for name, value in self.settings.items() if name not in self.plugin.defaults}
        control = read_method(read_recipe(DEFAULT_RECIPE, self.plugin.track).control)
        for plugin, settings in [(self.plugin, self.settings), (control, recipe_settings)]:
            # A teacher inherits `steps`, and would otherwise be trained in full.
            short_settings = {"device": "cpu", **settings, "steps": TIMING_STEP_COUNT}
            trainer = build_trainer(self.prepare_run(plugin, short_settings, fixture))[1]
            _train_to_step(trainer, TIMING_WARMUP_STEP_COUNT)
            warmup_seconds = trainer.step_seconds
            _train_to_step(trainer, TIMING_STEP_COUNT)
            durations.append(trainer.step_seconds - warmup_seconds)
        detail = f"a step takes about {durations[0] / durations[1]:.1f} times as long as {control.name}"
        if self.plugin.teachers or self.trainer.round_start_steps:
            detail += ", not counting teachers or before_round"
        return CheckResult("cost", "ok", detail)

    def run_checks(self) -> Iterator[CheckResult]:
        if self.misspelt_hooks:
            yield from (CheckResult("hooks", "FAIL", message) for message in self.misspelt_hooks)
            return
        if not self.step_count:
            yield CheckResult("losses", "note", "the method has no trainable parameters, so it takes no steps")
            return
        if not self.is_multi_label:
            yield self.check_settings()
        yield self.check_losses()
        if self.is_multi_label:
            yield self.check_class_independence()
        yield self.check_gradients()
        if self.trainer.method_stepped_parameters:
            yield self.check_optimizers()
        if self.spec.has_unlabelled_pool:
            yield self.check_unlabelled_clips()
        yield self.check_repeatability()
        yield self.check_resuming()
        if self.spec.make_timing_fixture:
            yield self.measure_step_time(self.spec.make_timing_fixture())
