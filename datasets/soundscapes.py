"""One-minute soundscapes with timed events, mixed from ESC-10 with a fixed seed.

The source recordings are divided among nine sites, and the sites among three folds. No source is in two sites.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np

from semibreve import Clip, Corpus, Event

#: The clips of ESC-10's other classes are backgrounds.
CLASSES = ["Baby cry", "Dog bark", "Person sneeze", "Rooster"]
FOLD_COUNT, SITE_COUNT, RECORDINGS_PER_SITE = 3, 9, 10
#: Each site's first recordings have no event.
EMPTY_RECORDINGS_PER_SITE = 2
RATE, SECONDS = 16_000, 60
FRAME_SAMPLES = RATE // 100
#: A frame is part of a sound if its power is within this many dB of the sound's peak. Shorter gaps are bridged.
DYNAMIC_RANGE_DB, MAX_GAP_FRAMES = 20, 25
#: A sound that is shorter, or whose peak is further below its clip's, is not used: it may be of another class.
MIN_SOUND_FRAMES, MAX_PEAK_DROP_DB = 12, 8
SNR_RANGE_DB = (0, 20)
OVERLAP_PROBABILITY = 0.15
ANNOTATIONS = "events.json"

#: Waveforms at `RATE`, by class.
type Sounds = Mapping[str, Sequence[np.ndarray]]


def compute_rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(samples))))


def apply_fades(samples: np.ndarray, fade_samples: int) -> np.ndarray:
    """Fade in and out. Two overlapping fades of uncorrelated signals have constant power."""
    distances = np.minimum(np.arange(len(samples)), np.arange(len(samples))[::-1]) + 0.5
    return np.asarray(samples * np.sqrt(np.minimum(distances / fade_samples, 1)))


def find_sounds(samples: np.ndarray) -> list[np.ndarray]:
    """Return the loud stretches of a clip, without the silence or noise before, between and after them."""
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    levels = 10 * np.log10(np.convolve(frames.var(1), np.ones(3) / 3, "same") + 1e-12)
    # In a noisy clip, the threshold is midway between the noise floor and the peak.
    threshold = max(levels.max() - DYNAMIC_RANGE_DB, (levels.max() + np.percentile(levels, 10)) / 2)
    active_frames = np.flatnonzero(levels >= threshold)
    return [
        frames[run[0] : run[-1] + 1].ravel()
        for run in np.split(active_frames, np.flatnonzero(np.diff(active_frames) > MAX_GAP_FRAMES) + 1)
        if run[-1] + 1 - run[0] >= MIN_SOUND_FRAMES and levels[run].max() >= levels.max() - MAX_PEAK_DROP_DB
    ]


def make_background(textures: Sounds, generator: np.random.Generator) -> np.ndarray:
    """Return `SECONDS` at unit RMS: crossfaded excerpts of one or two clips, over a floor of pink noise."""
    sample_count = SECONDS * RATE
    spectrum = np.fft.rfft(generator.standard_normal(sample_count))
    noise = np.fft.irfft(spectrum / np.sqrt(np.maximum(np.fft.rfftfreq(sample_count, 1 / RATE), 50)))
    background = noise / compute_rms(noise) * 10 ** (generator.uniform(-30, -10) / 20)
    for name in generator.choice(  # type: ignore[call-overload]
        sorted(textures), min(len(textures), generator.integers(1, 3)), replace=False
    ):
        texture = textures[name][generator.integers(len(textures[name]))]  # type: ignore[call-overload]
        excerpt_samples = len(texture) // 2
        fade_samples = excerpt_samples // 8
        layer = np.zeros(sample_count + 2 * excerpt_samples)
        for start in range(0, sample_count + fade_samples, excerpt_samples - fade_samples):
            excerpt = texture[generator.integers(excerpt_samples) :][:excerpt_samples]
            layer[start : start + excerpt_samples] += apply_fades(excerpt, fade_samples)
        layer = layer[fade_samples:][:sample_count]
        background += layer / compute_rms(layer) * 10 ** (generator.uniform(-10, 0) / 20)
    return np.asarray(background / compute_rms(background))


def mix_soundscape(
    sounds: Sounds, textures: Sounds, event_count: int, generator: np.random.Generator
) -> tuple[np.ndarray, list[Event]]:
    """Return `SECONDS` of audio at `RATE`, and its events: at most `event_count`, of up to three classes of `sounds`.

    An event's SNR is its RMS over the background's. Two events of one class are at least 1 s apart.
    """
    import soxr

    mixture = make_background(textures, generator)
    names = generator.choice(  # type: ignore[call-overload]
        sorted(sounds), min(len(sounds), generator.integers(2, 4)), replace=False
    ).tolist()
    events: list[Event] = []
    for _ in range(event_count):
        name = names[generator.integers(len(names))]
        sound = sounds[name][generator.integers(len(sounds[name]))]  # type: ignore[call-overload]
        sound = apply_fades(soxr.resample(sound, RATE, RATE * generator.uniform(0.92, 1.08)), FRAME_SAMPLES // 2)
        onset = generator.uniform(0, SECONDS)
        others = [event for event in events if event.label != name]
        if others and generator.random() < OVERLAP_PROBABILITY:
            other = others[generator.integers(len(others))]
            onset = generator.uniform(other.start, other.end)
        start = min(round(onset * RATE), len(mixture) - len(sound))
        event = Event(name, start / RATE, (start + len(sound)) / RATE)
        if all(other.label != name or max(other.start - event.end, event.start - other.end) >= 1 for other in events):
            gain = 10 ** (generator.uniform(*SNR_RANGE_DB) / 20) / compute_rms(sound)
            mixture[start : start + len(sound)] += gain * sound
            events.append(event)
    return mixture * min(10 ** (generator.uniform(-50, -30) / 20), 0.95 / np.abs(mixture).max()), events


def assign_sites(clips: Sequence[Clip]) -> list[list[Clip]]:
    """Return each site's ESC-10 clips. The takes of a source, such as `1-100032-A` and `1-100032-B`, stay together."""
    takes_by_source = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.path.name):
        takes_by_source[clip.path.name.split("-")[1]].append(clip)
    sites: list[list[Clip]] = [[] for _ in range(SITE_COUNT)]
    counts = Counter[tuple[int, str | None]]()
    for takes in sorted(takes_by_source.values(), key=len, reverse=True):
        *_, index = min((counts[index, takes[0].label], len(site), index) for index, site in enumerate(sites))
        sites[index] += takes
        counts.update((index, clip.label) for clip in takes)
    return sites


def load_sources(clips: Sequence[Clip]) -> tuple[Sounds, Sounds]:
    """Decode ESC-10 `clips`, and return the event sounds and the background textures in them."""
    import soundfile
    import soxr

    sounds: dict[str, list[np.ndarray]] = {}
    textures: dict[str, list[np.ndarray]] = {}
    for clip in clips:
        channels, rate = soundfile.read(clip.path, always_2d=True)
        samples = soxr.resample(channels.mean(1), rate, RATE)
        if clip.label not in CLASSES:
            # ESC-10 pads short recordings with silence.
            first, *_, last = np.flatnonzero(np.abs(samples) > 1e-3 * np.abs(samples).max())
            if last - first >= 2 * RATE:
                textures.setdefault(str(clip.label), []).append(samples[first:last])
        elif clip_sounds := find_sounds(samples):
            sounds.setdefault(clip.label, []).extend(clip_sounds)
    return sounds, textures


class Soundscapes(Corpus):
    title = "Soundscapes (mixed from ESC-10)"
    licence = "CC BY 3.0"
    is_public = True
    citation = (
        'Sounds: K. J. Piczak, "ESC: Dataset for Environmental Sound Classification", ACM Multimedia 2015, '
        "and the recordists that ESC-10 names."
    )
    folders = ["soundscapes"]
    derived_from = ["esc10"]
    offers = ["classes", "multi_label", "events"]
    sizes = dict.fromkeys(range(1, FOLD_COUNT + 1), SITE_COUNT * RECORDINGS_PER_SITE // FOLD_COUNT)
    sample_rate = RATE
    clip_seconds = 1.0
    development = True

    def clips(self, root: Path) -> Iterator[Clip]:
        annotations = json.loads((root / ANNOTATIONS).read_bytes())
        for site, index in product(range(SITE_COUNT), range(RECORDINGS_PER_SITE)):
            name = f"site{site}-{index}.flac"
            events = tuple(Event(*fields) for fields in annotations[name])
            yield Clip(root / name, None, fold=site % FOLD_COUNT + 1, group=f"site{site}", events=events)

    def derive(self, root: Path, *sources: Sequence[Clip]) -> None:
        import soundfile

        annotations = {}
        for site, clips in enumerate(assign_sites(sources[0])):
            sounds, textures = load_sources(clips)
            for index in range(RECORDINGS_PER_SITE):
                generator = np.random.default_rng([site, index])
                event_count = 0 if index < EMPTY_RECORDINGS_PER_SITE else int(generator.integers(6, 15))
                samples, events = mix_soundscape(sounds, textures, event_count, generator)
                name = f"site{site}-{index}.flac"
                soundfile.write(root / name, samples, RATE)
                annotations[name] = [[event.label, event.start, event.end] for event in events]
        (root / ANNOTATIONS).write_text(json.dumps(annotations))
