"""CLO-43SD: flight calls of 43 wood-warbler species, in five stratified folds that keep each bird's calls together.

The corpus has no official folds. Several hundred of its 5,428 files repeat another file's call, with different
boundaries or quantisation noise, so only the first file of each call is listed.
"""

import re
import wave
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from semibreve import Archive, Clip, Corpus, SemibreveError
from semibreve.core.grouping import group_by
from semibreve.data.splits.folds import assign_stratified_folds
from semibreve.data.splits.links import Link, find_connected_components, link_equal_keys

FOLDS = (1, 2, 3, 4, 5)
# A file name is a species code, a series name and a four-digit call number. A nine-digit number in the series name,
# such as `238039353` or `2330-55382`, is taken to identify a bird.
BIRD_NUMBER = re.compile(r"(?<!\d)(\d{4})-?(\d{5})(?=\D|\d{4}$|$)")
ENVELOPE_WINDOW = np.hanning(128).astype(np.float32)
FRAME_WINDOW = np.hanning(1024)
PADDING = np.zeros(len(FRAME_WINDOW) // 2, np.float32)
PEAK_LENGTH = 32
# No two of the corpus's signatures have a similarity from 0.72 to 0.78, so rounding cannot change the result.
MIN_DUPLICATE_SIMILARITY = 0.75


def get_bird_number(path: Path) -> str | None:
    match = BIRD_NUMBER.search(path.stem)
    return match[1] + match[2] if match else None


def read_samples(path: Path) -> np.ndarray:
    """Return the file's samples, with half a frame of zeros on either side."""
    try:
        with wave.open(str(path)) as reader:
            samples = np.frombuffer(reader.readframes(reader.getnframes()), "<i2")
    except (wave.Error, EOFError, ValueError):
        raise SemibreveError(f"{path} is not a 16-bit WAV file.") from None
    return np.concatenate([PADDING, samples, PADDING])


def compute_signature(samples: np.ndarray) -> np.ndarray:
    """Return the fine structure of the log spectrum around the loudest instant of `samples`, as a unit vector.

    It depends mostly on the background noise, so two similar calls differ, and two copies of one do not.
    """
    envelope = np.convolve(np.diff(samples) ** 2, ENVELOPE_WINDOW, "same")
    start = envelope[len(PADDING) - 1 : 1 - len(PADDING)].argmax()
    signature = np.diff(np.log1p(np.abs(np.fft.rfft(samples[start : start + len(FRAME_WINDOW)] * FRAME_WINDOW))))
    return np.asarray(signature / max(np.linalg.norm(signature), 1e-9))


def link_duplicates(clips: Sequence[Clip]) -> Iterator[Link]:
    """Link the clips of one species that have equal samples from their peak on, or similar signatures."""
    for indices in group_by(range(len(clips)), lambda index: clips[index].label).values():
        waveforms = [read_samples(clips[index].path) for index in indices]
        peaks = (samples[np.abs(samples).argmax() :][:PEAK_LENGTH].tobytes() for samples in waveforms)
        yield from link_equal_keys(zip(indices, peaks, strict=True))
        signatures = np.stack(list(map(compute_signature, waveforms)))
        for first, second in np.argwhere(np.triu(signatures @ signatures.T, 1) > MIN_DUPLICATE_SIMILARITY):
            yield indices[first], indices[second]


def list_distinct_calls(audio_directory: Path) -> list[Clip]:
    """Return one clip per call, grouped by bird. Two bird numbers that share a call form one group."""
    paths = sorted(audio_directory.glob("[A-Z]*.wav"), key=lambda path: path.name)
    clips = [Clip(path, path.name[:4], group=get_bird_number(path)) for path in paths]
    indices = range(len(clips))
    duplicates = list(link_duplicates(clips))
    same_bird = link_equal_keys((index, clip.group) for index, clip in enumerate(clips))
    for component in find_connected_components(indices, [*duplicates, *same_bird]):
        group = min(filter(None, (clips[index].group for index in component)), default=None)
        for index in component:
            clips[index] = replace(clips[index], group=group)
    return [clips[component[0]] for component in find_connected_components(indices, duplicates)]


class CLO43SD(Corpus):
    title = "CLO-43SD"
    licence = "CC0 1.0"
    is_public = True
    citation = (
        'J. Salamon et al., "Towards the Automatic Classification of Avian Flight Calls for Bioacoustic Monitoring", '
        "PLOS ONE 2016. Data: doi.org/10.5061/dryad.j2t92."
    )
    folders = ["CLO-43SD-AUDIO"]
    archive = Archive("https://datadryad.org/bitstream/handle/10255/dryad.111783/CLO-43SD-AUDIO.tar.gz")
    sizes = dict(zip(FOLDS, [1_008, 1_000, 1_022, 985, 1_002], strict=True))
    sample_rate = 22_050
    clip_seconds = 0.25
    development = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """A series without a bird number is cut into five runs of consecutive calls, which are assigned like birds.

        Such a series is the only one of many species, which would have no training clips if it were held out whole.
        """
        clips = list_distinct_calls(root / "audio")
        components = []
        for indices in group_by(range(len(clips)), lambda i: clips[i].group or clips[i].path.stem[:-4]).values():
            run_count = 1 if clips[indices[0]].group else min(len(FOLDS), len(indices))
            components += [run.tolist() for run in np.array_split(indices, run_count)]
        for index, fold in assign_stratified_folds(clips, components, FOLDS).items():
            yield replace(clips[index], fold=fold)
