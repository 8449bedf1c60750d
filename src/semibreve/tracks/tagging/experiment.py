"""Batching and evaluation for one tagging run. It holds the hidden labels and test clips, which no method is given."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_json
from semibreve.data.splits.split import Split
from semibreve.features.store import UNKNOWN, FeatureStore
from semibreve.ssl.functional import mix_rows
from semibreve.tracks.base import RunContext
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.tagging.components import load_augmentation, make_augmenter, make_network_config
from semibreve.tracks.tagging.model_file import VALUES_PER_BATCH, StoredModel, trace_functions
from semibreve.tracks.tagging.multi_label import MultiLabelSupervision
from semibreve.tracks.tagging.networks import NetworkConfig
from semibreve.tracks.tagging.settings import TaggingSettings
from semibreve.tracks.tagging.single_label import SingleLabelSupervision
from semibreve.tracks.tagging.supervision import Supervision, subsample_evenly, use_fp32
from semibreve.tracks.tagging.task import Batch
from semibreve.tracks.tagging.teachers import load_teacher
from semibreve.tracks.tagging.windows import WindowLoader
from semibreve.training.hardware import Hardware
from semibreve.training.method import Method, PoolPass, locate_function
from semibreve.training.rng import RandomStreams
from semibreve.training.samplers import BatchSampler

# Input statistics are computed on a subsample, so their cost is bounded on any corpus.
MAX_STATISTICS_WINDOWS = 20_000
# Augmenting a block of several steps' batches at once amortises the overhead of its many small operations.
STEPS_PER_BLOCK = 8
# The schedule under `max_steps`.
MIN_STEPS = 2_000
STEPS_PER_TRAINING_WINDOW = 3


def compute_batch_sizes(
    settings: TaggingSettings, labelled_count: int, pool_size: int, *, uses_pool: bool
) -> tuple[int, int, float]:
    """Return the labelled batch size, the unlabelled batch size and the steps per epoch.

    Without `settings.unlabelled_ratio`, `batch_size` is divided in proportion to `labelled_count` and `pool_size`.
    """
    if settings.unlabelled_ratio:
        # An epoch is one pass over the pool, for the supervised baseline too, so every method has the same step count.
        unlabelled_batch_size = max(1, round(settings.batch_size * settings.unlabelled_ratio))
        return settings.batch_size, unlabelled_batch_size, pool_size / unlabelled_batch_size
    dataset_size = labelled_count + (pool_size if uses_pool else 0)
    batch_size = min(settings.batch_size, dataset_size)
    max_labelled_batch_size = batch_size - 1 if uses_pool else batch_size
    labelled_batch_size = max(1, min(max_labelled_batch_size, round(batch_size * labelled_count / dataset_size)))
    return labelled_batch_size, max(1, batch_size - labelled_batch_size), dataset_size / batch_size


def count_training_steps(settings: TaggingSettings, window_count: int, steps_per_epoch: float) -> int:
    """Return the length of a run on `window_count` training windows, labelled or not."""
    if settings.max_steps:
        return min(settings.max_steps, max(MIN_STEPS, STEPS_PER_TRAINING_WINDOW * window_count))
    return settings.steps or math.ceil((settings.epochs or 0) * steps_per_epoch - 1e-9)


def find_mixed_view(kinds: Sequence[str]) -> int | None:
    """Return the index of the labelled view that `weak_fraction` applies to: the first augmented one, if strong."""
    first_kind = next((kind for kind in kinds if kind != "plain"), None)
    return kinds.index("strong") if first_kind == "strong" else None


class TaggingExperiment:
    """The tagging track's `Experiment`."""

    def __init__(self, context: RunContext, method: type[Method], streams: RandomStreams, hardware: Hardware) -> None:
        setting_values: dict[str, Any] = context.settings
        settings = TaggingSettings(**setting_values)
        self.store = store = FeatureStore.load(context.features_directory)
        self.window_counts = np.diff(store.offsets)
        split = Split.load(context.split_path)
        # An unreadable unlabelled clip has no windows.
        self.split = split = replace(split, unlabelled=split.unlabelled[self.window_counts[split.unlabelled] > 0])
        self.streams = streams
        self.device = hardware.device
        self.views = method.views
        self.windows = WindowLoader(store, hardware.device)
        self.mixup_alpha = settings.mixup
        self.weak_fraction = settings.weak_fraction
        self.class_names = [store.classes[label] for label in split.classes]
        uses_augmenter = settings.augment and not settings.augmentation
        self.supervision: Supervision
        if store.targets:
            mixes_windows = uses_augmenter and not store.frontend.encoder
            self.supervision = MultiLabelSupervision(store, split, self.windows, streams, mixes_windows=mixes_windows)
        else:
            self.supervision = SingleLabelSupervision(store, split, self.windows, streams)
        split = self.supervision.split

        training_clips = np.union1d(split.labelled, split.unlabelled)
        training_windows, _ = store.get_windows(training_clips)
        pool_includes_labelled = settings.unlabelled_ratio or not len(split.unlabelled)
        pool_clips = training_clips if pool_includes_labelled else split.unlabelled
        self.pool_windows, _ = store.get_windows(pool_clips)
        pool_size = len(self.pool_windows)
        self.labelled_batch_size, unlabelled_batch_size, steps_per_epoch = compute_batch_sizes(
            settings, self.supervision.labelled_count, pool_size, uses_pool=bool(self.views.get("unlabelled"))
        )
        # Overlapping windows hold the same audio, so they do not lengthen the run.
        hop_fraction = store.frontend.window_hop_seconds / store.frontend.seconds
        self.steps = count_training_steps(settings, round(hop_fraction * len(training_windows)), steps_per_epoch)
        self.labelled_batch_count = method.labelled_batches
        self.pool_sampler = BatchSampler(streams, "pool", pool_size, unlabelled_batch_size)
        self.steps_per_block = STEPS_PER_BLOCK if uses_augmenter else 1
        self.cached_block_index = -1
        self.cached_batches: list[Batch] = []

        mean, std, spectra = self._compute_statistics(subsample_evenly(training_windows, MAX_STATISTICS_WINDOWS))
        self.mean_spectrum = spectra.mean(0)
        self.plugin_augment = load_augmentation(context)
        self.augmenter = None
        if uses_augmenter:
            self.augmenter = make_augmenter(settings, store.frontend, spectra, mean, streams.make_generator("jitter"))

        def describe_network(run_context: RunContext) -> NetworkConfig:
            class_count = len(self.class_names)
            return make_network_config(run_context, store.frontend, class_count, mean, std, bf16=hardware.bf16)

        self.network_config = describe_network(context)
        self.crop_clips = context.dataset.crop_clips
        #: A pass over the pool covers these clips: the pool's, then any labelled clips outside it.
        self.pass_clips = np.concatenate([pool_clips, np.setdiff1d(split.labelled, pool_clips)])
        self.task = self.supervision.task_class(
            self.network_config,
            streams,
            self.windows.to_device(self.supervision.class_prior).float(),
            pool_size,
            settings.label_smoothing,
            steps=self.steps,
            pool_labels=self._get_visible_labels(pool_clips),
            teachers={
                name: load_teacher(context, teacher, describe_network(teacher))
                for name, teacher in context.teachers.items()
            },
        )
        self.diagnostics_callback = self.supervision.make_diagnostics_callback(self.task, pool_clips)
        self.evaluation_callback = None
        if settings.best_epoch and len(split.test):
            self.evaluation_callback = self.supervision.make_best_epoch_callback(self.steps, steps_per_epoch)

    def _get_visible_labels(self, clip_indices: np.ndarray) -> Tensor:
        return self.windows.to_device(self.supervision.get_visible_labels(clip_indices))

    def _compute_statistics(self, window_indices: np.ndarray) -> tuple[float, float, Tensor]:
        """The windows' mean and standard deviation, and their mean spectra, shape `(windows, n_mels)`."""
        moments = [(chunk.mean(1), chunk.square().mean(1)) for chunk in self.windows.iterate_chunks(window_indices)]
        spectra, mean_squares = (torch.cat(tensors) for tensors in zip(*moments, strict=True))
        mean = spectra.double().mean().item()
        return mean, math.sqrt(max(mean_squares.double().mean().item() - mean**2, 1e-4)), spectra

    def _augment(self, clips: Tensor, kind: str, stream_name: tuple[str | int, ...]) -> Tensor:
        """Return the "plain", "weak" or "strong" view of `clips`, from the random stream `stream_name`."""
        if kind != "plain" and self.plugin_augment:
            with self.streams.fork_torch_rng(*stream_name, include_cuda=clips.is_cuda):
                return self.plugin_augment(clips.float(), strong=kind == "strong")
        if kind != "plain" and self.augmenter:
            generator = self.streams.make_generator(*stream_name)
            draws = generator.random((len(clips), self.augmenter.draw_count), np.float32)
            return self.augmenter(clips, self.windows.to_device(draws), strong=kind == "strong")
        return clips.float()

    def _make_mixed_view(self, clips: Tensor, block_index: int, stream_name: tuple[str | int, ...]) -> Tensor:
        """Return weak views of an evenly spaced `weak_fraction` of `clips`, and strong views of the others."""
        positions = block_index * len(clips) + np.arange(len(clips) + 1)
        is_weak = np.diff(np.floor(positions * self.weak_fraction)) > 0
        rows_by_kind = {"strong": np.flatnonzero(~is_weak), "weak": np.flatnonzero(is_weak)}
        parts = [
            self._augment(clips[self.windows.to_device(rows)], kind, (*stream_name, kind))
            for kind, rows in rows_by_kind.items()
            if len(rows)
        ]
        if parts[0].shape[1:] != parts[-1].shape[1:]:
            raise SemibreveError(
                f"The augmentation's strong and weak views have shapes {tuple(parts[0].shape[1:])} and "
                f"{tuple(parts[-1].shape[1:])}, so they cannot share a batch. Make them equal, or set weak_fraction=0."
            )
        return torch.cat(parts)[self.windows.to_device(np.concatenate(list(rows_by_kind.values())).argsort())]

    def _make_views(self, subset: str, clips: Tensor, block_index: int) -> list[Tensor]:
        """The method's views of the "labelled" or "unlabelled" `subset`.

        Each view has its own random stream, so a method's other views never change it.
        """
        kind_counts = Counter[str]()
        views: list[Tensor] = []
        kinds = self.views.get(subset, ())
        for index, kind in enumerate(kinds):
            kind_counts[kind] += 1
            stream_name = "view", subset, kind, kind_counts[kind], block_index
            if self.weak_fraction and subset == "labelled" and index == find_mixed_view(kinds):
                views.append(self._make_mixed_view(clips, block_index, stream_name))
            else:
                views.append(self._augment(clips, kind, stream_name))
        return views

    def _apply_mixup(
        self, views: list[Tensor], targets: Tensor, generator: np.random.Generator, batch_count: int
    ) -> tuple[list[Tensor], Tensor]:
        """Mixup within each of `batch_count` concatenated batches, with the same partner and lambda in every view."""
        permutations = generator.permuted(np.arange(len(targets)).reshape(batch_count, -1), axis=1)
        partner_indices = self.windows.to_device(permutations.ravel())
        lambdas = self.windows.to_device(
            generator.beta(self.mixup_alpha, self.mixup_alpha, len(targets)).astype(np.float32)
        )
        is_unknown = targets.minimum(targets[partner_indices]) < 0
        mixed_targets = mix_rows(targets, partner_indices, lambdas).masked_fill(is_unknown, UNKNOWN)
        return [mix_rows(view, partner_indices, lambdas) for view in views], mixed_targets

    def _split_by_step(self, views: list[Tensor]) -> list[tuple[Tensor, ...]]:
        # With `chunk`, autograd would track the results as views of one tensor, and reject in-place edits.
        chunks_by_view = [view.unsafe_chunk(self.steps_per_block) for view in views]
        return [tuple(chunks[step] for chunks in chunks_by_view) for step in range(self.steps_per_block)]

    def _make_block(self, block_index: int) -> list[Batch]:
        steps = range(block_index * self.steps_per_block, (block_index + 1) * self.steps_per_block)
        clips, labels = self.supervision.sample_labelled(
            block_index, steps, self.labelled_batch_size, self.labelled_batch_count
        )
        views = self._make_views("labelled", clips, block_index)
        targets = labels
        if self.mixup_alpha:
            generator = self.streams.make_generator("mixup", block_index)
            batch_count = len(steps) * self.labelled_batch_count
            views, targets = self._apply_mixup(views, self.task.one_hot(labels), generator, batch_count)
        fields: list[Sequence[Any]] = [self._split_by_step(views), labels.chunk(len(steps)), targets.chunk(len(steps))]
        if self.views.get("unlabelled"):
            pool_index = np.concatenate([self.pool_sampler(step) for step in steps])
            views = self._make_views("unlabelled", self.windows[self.pool_windows[pool_index]], block_index)
            fields += [self._split_by_step(views), self.windows.to_device(pool_index).chunk(len(steps))]
        return [Batch(*values) for values in zip(*fields, strict=True)]

    def get_batch(self, step: int) -> Batch:
        """The augmented batch for `step`, on the device. It does not depend on earlier calls."""
        block_index, offset = divmod(step, self.steps_per_block)
        if block_index != self.cached_block_index:
            self.cached_batches = self._make_block(block_index)
            self.cached_block_index = block_index
        return self.cached_batches[offset]

    def run_pool_pass(self, method: Method) -> PoolPass:
        """Apply `method.predict_pool` to every training window, without augmentation."""
        window_indices, _ = self.store.get_windows(self.pass_clips)
        outputs_by_chunk = []
        for chunk in self.windows.iterate_chunks(window_indices):
            result = method.predict_pool(chunk)
            outputs = result if isinstance(result, tuple) else (result,)
            if not all(isinstance(output, Tensor) and output.shape[:1] == chunk.shape[:1] for output in outputs):
                raise SemibreveError(
                    f"{locate_function(method.predict_pool)}: predict_pool() must return a tensor, or a tuple of "
                    f"tensors, with one row for each of its {len(chunk)} inputs."
                )
            outputs_by_chunk.append(outputs)
        tensors = tuple(torch.cat(chunks) for chunks in zip(*outputs_by_chunk, strict=True))
        return PoolPass(tensors if isinstance(result, tuple) else tensors[0], self._get_visible_labels(self.pass_clips))

    def evaluate(self, method: Method) -> Evaluation:
        """Evaluate the final model, once. The diagnostics are for tuning settings without the test clips."""
        store, split = self.store, self.split
        use_fp32(method)
        evaluation = self.supervision.evaluate(method)
        clip_counts = {name: len(getattr(split, name)) for name in ("labelled", "unlabelled", "validation", "test")}
        return replace(
            evaluation,
            clips=clip_counts | evaluation.clips,
            labelled_key=hash_json(store.clip_ids[split.labelled].tolist()),
            notes=[*store.folds.notes, *evaluation.notes],
            frontend=asdict(store.frontend),
            network={name: value for name, value in vars(self.network_config).items() if name != "make_encoder"},
        )

    def save_model(self, method: Method, path: Path, thresholds: Mapping[str, float]) -> None:
        """Trace `method` and write the model file to `path`. This moves `method` to the CPU."""
        use_fp32(method)
        frontend = self.store.frontend
        split = self.split
        batch_size = max(1, VALUES_PER_BATCH // (frontend.frames * frontend.bands))
        example_inputs = self.windows[np.resize(self.pool_windows, batch_size)].float().cpu()
        compute_logits = self.supervision.make_logit_function(method.cpu())
        graphs = trace_functions({"logits": compute_logits, "embeddings": method.network.embed}, example_inputs)
        data_statistics = self.store.longest_seconds, self.store.lowest_rate, self.mean_spectrum.tolist()
        model = StoredModel(
            self.class_names,
            frontend,
            self.crop_clips,
            *data_statistics,
            batch_size,
            graphs,
            averages_power=True,
            thresholds=self.supervision.list_thresholds(thresholds),
            training_clip_ids=self.store.clip_ids[np.concatenate([split.labelled, split.unlabelled, split.validation])],
        )
        model.save(path)
