"""Drawing the augmented views of one training step's batch."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from semibreve.core.errors import INTERRUPTS, SemibreveError
from semibreve.core.fs import atomic_write
from semibreve.core.plugins import load_plugin
from semibreve.execution.failures import describe_failure
from semibreve.features.config import Frontend
from semibreve.pipeline import prepare_data
from semibreve.planning.run_config import Run
from semibreve.tracks.tagging.experiment import TaggingExperiment
from semibreve.training.hardware import choose_hardware, isolate_torch_state
from semibreve.training.rng import RandomStreams

PANEL_INCHES = (1.6, 1.3)
MAX_TITLE_LENGTH = 20
COLORMAP = "magma"


@dataclass(frozen=True)
class ViewRow:
    #: "labelled" or "unlabelled".
    subset: str
    #: "plain", "weak" or "strong"; or "original" for the clips before augmentation, which the method does not get.
    kind: str
    #: Shape `(batch, time, n_mels)`.
    values: np.ndarray


@dataclass(frozen=True)
class BatchViews:
    title: str
    rows: list[ViewRow]
    #: The heading of each clip, by subset.
    clip_titles: dict[str, list[str]]
    frontend: Frontend


def _format_target(target: Tensor, class_names: list[str]) -> str:
    """Format a class index, or targets of shape `(num_classes,)`, which are negative where unknown."""
    if not target.ndim:
        return class_names[int(target)][:MAX_TITLE_LENGTH]
    weights = ((name[:MAX_TITLE_LENGTH], weight) for name, weight in zip(class_names, target.tolist(), strict=True))
    lines = [f"{weight:.2f} {name}" if weight > 0 else f"unknown: {name}" for name, weight in weights if weight]
    return "\n".join(lines) or "none"


def _compute_views(run: Run, step: int) -> BatchViews:
    config = run.config
    settings: dict[str, Any] = config.settings
    method_class = getattr(load_plugin("methods", config.method.sources), config.method.class_name)
    kinds = {subset: list(view_kinds) for subset, view_kinds in method_class.views.items() if view_kinds}
    # Each view has its own random stream, so the extra plain view changes none of the method's.
    views = {subset: ["plain", *view_kinds] for subset, view_kinds in kinds.items()}
    experiment = TaggingExperiment(
        replace(run.make_context(), teachers={}),
        type(method_class.__name__, (method_class,), {"views": views}),
        RandomStreams(run.fold, run.seed),
        choose_hardware(settings["device"], settings["precision"], settings["threads"]),
    )
    if not 0 <= step < experiment.steps:
        raise SemibreveError(f"--step must be from 0 to {experiment.steps - 1:,}, not {step:,}.")
    batch = experiment.get_batch(step)
    rows = [
        ViewRow(subset, kind, view.detach().float().cpu().numpy())
        for subset, view_kinds in kinds.items()
        for kind, view in zip(["original", *view_kinds], getattr(batch, subset), strict=True)
        if kind != "original" or "plain" not in view_kinds
    ]
    for row in rows:
        if row.values.ndim != 3:
            raise SemibreveError(f"The {row.kind} view has shape {row.values.shape}, expected (batch, time, n_mels).")
    clip_titles = {
        "labelled": [_format_target(target, experiment.class_names) for target in batch.targets],
        "unlabelled": [f"pool_index {index}" for index in batch.pool_index.tolist()],
    }
    return BatchViews(f"{run}, step {step}", rows, clip_titles, experiment.store.frontend)


def compute_views(run: Run, step: int) -> BatchViews:
    """Return the views that `run`'s method gets at `step`. Missing features are prepared, and nothing is trained."""
    config = run.config
    if not config.track.has_views:
        raise SemibreveError(
            f"`views` requires a tagging method, but {config.method.name}'s track is {config.track.name}."
        )
    prepare_data(run)
    try:
        with isolate_torch_state(str(config.settings["device"])):
            return _compute_views(run, step)
    except INTERRUPTS:
        raise
    except BaseException as error:
        raise SemibreveError(describe_failure(error, config.sources)) from error


def draw_views(views: BatchViews, path: Path, max_clip_count: int) -> None:
    """Write an image with one row per view and one column per clip, on one colour scale, in `path`'s format."""
    rows = [replace(row, values=row.values[:max_clip_count]) for row in views.rows]
    column_count = max(len(row.values) for row in rows)
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * max(column_count, 3) + 1.5, height * len(rows) + 1), layout="constrained")
    grid = figure.subplots(len(rows), column_count, squeeze=False)
    is_waveform = views.frontend.bands == 1
    norm = Normalize()
    norm.autoscale(np.ma.masked_invalid(np.concatenate([row.values.ravel() for row in rows])))
    for row_index, (row, row_axes) in enumerate(zip(rows, grid, strict=True)):
        for axes in row_axes[len(row.values) :]:
            axes.set_axis_off()
        for axes, values, title in zip(row_axes, row.values, views.clip_titles[row.subset], strict=False):
            if is_waveform:
                axes.plot(values[:, 0], linewidth=0.3)
                axes.set_ylim(norm.vmin, norm.vmax)
            else:
                axes.imshow(values.T, origin="lower", aspect="auto", interpolation="none", cmap=COLORMAP, norm=norm)
            axes.set(xticks=[], yticks=[])
            if not row_index or rows[row_index - 1].subset != row.subset:
                axes.set_title(title, fontsize="small", parse_math=False)
        frame_count, band_count = row.values.shape[1:]
        row_axes[0].set_ylabel(f"{row.subset}\n{row.kind}\n{frame_count} × {band_count}", fontsize="small")
    is_log_mel = not views.frontend.encoder
    caption = "samples (across) × amplitude (up)"
    if not is_waveform:
        figure.colorbar(ScalarMappable(norm, COLORMAP), ax=grid, label="dB" if is_log_mel else "", aspect=40, pad=0.01)
        caption = f"frames (across) × {'mel bands' if is_log_mel else 'features'} (up)"
    figure.suptitle(views.title, parse_math=False, wrap=True)
    figure.supxlabel(f"Each panel: {caption}", fontsize="small")
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
