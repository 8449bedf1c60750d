"""`semibreve predict` for an enhancement model."""

from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.data.audio import open_clip
from semibreve.data.corpus import Clip
from semibreve.data.inputs import find_files
from semibreve.data.manifests.writers import get_output_paths, raise_if_exists
from semibreve.tracks.enhancement.predictor import DEFAULT_SUFFIX, Denoiser
from semibreve.tracks.prediction import PredictRequest, collect_errors, track_progress


def enhance_files(model: Denoiser, request: PredictRequest, errors: list[str]) -> int:
    """Write an enhanced copy of each file, append per-file errors to `errors`, and return the file count."""
    if not (output_directory := request.output) or output_directory.is_file():
        raise SemibreveError("An enhancement model writes one file per recording, so --output must name a directory.")
    durations = {}
    suffixes = {}
    for name in find_files(request.files, errors):
        with collect_errors(name, errors), open_clip(Clip(Path(name), None)) as (file, frame_count):
            durations[name] = frame_count / file.samplerate
            suffixes[name] = "" if file.encoding else DEFAULT_SUFFIX
    targets = get_output_paths(list(durations), output_directory) if durations else {}
    targets = {name: target.with_name(target.name + suffixes[name]) for name, target in targets.items()}
    for target in targets.values():
        raise_if_exists(target)
    with track_progress(sum(durations.values())) as on_progress:
        for name, target in targets.items():
            with collect_errors(name, errors):
                model.enhance_file(Path(name), target, on_progress)
    return len(targets)
