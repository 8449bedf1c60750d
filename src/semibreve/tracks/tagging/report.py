"""`semibreve inspect` for a tagging dataset."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from semibreve.core.config import Settings, build_dataclass
from semibreve.core.errors import error_context
from semibreve.core.formatting import format_count, format_table
from semibreve.core.grouping import group_by
from semibreve.data.audio import AudioInfo, format_file_notes, scan_audio
from semibreve.data.copies import VERIFICATION_NOTES
from semibreve.data.corpus import Clip, Event
from semibreve.data.dataset import Dataset
from semibreve.data.manifests.reader import TAGGING_FORMAT, format_column_mapping
from semibreve.data.segments import NO_BACKGROUND_NOTE, is_short_segment, lacks_background, widen_segments
from semibreve.data.splits.duplicates import make_folds
from semibreve.data.splits.folds import Folds, Partition
from semibreve.features.config import FeatureSettings
from semibreve.features.shared_band import resolve_frontend, withhold_narrowband_clips
from semibreve.features.targets import check_event_times, list_classes

MAX_CLIPS_SHOWN = 5
# A shorter segment usually means that times in minutes were parsed as seconds.
MIN_SECONDS = 0.1


def _group_by_class(clips: Sequence[Clip], audio_infos: Sequence[AudioInfo]) -> dict[str, list[AudioInfo]]:
    """Return the readable clips of each class, in alphabetical order and with the unlabelled ones last."""
    classes: dict[str, list[AudioInfo]] = {name: [] for name in [*list_classes(clips), "(none)", "(unlabelled)"]}
    for clip, audio_info in zip(clips, audio_infos, strict=True):
        if not audio_info.is_skipped:
            for name in clip.class_names or ["(none)" if clip.is_labelled else "(unlabelled)"]:
                classes[name].append(audio_info)
    return {name: class_infos for name, class_infos in classes.items() if class_infos}


def _format_rates(audio_infos: Sequence[AudioInfo]) -> str:
    counts = Counter(audio_info.sample_rate for audio_info in audio_infos if not audio_info.is_skipped).most_common()
    return ", ".join(f"{rate:,} Hz ({format_count(count, 'clip')})" for rate, count in counts)


def _format_class_rates(clips: Sequence[Clip], audio_infos: Sequence[AudioInfo]) -> str:
    rows = [
        [
            label,
            _format_rates(class_infos),
            f"{statistics.median_low(audio_info.bandwidth for audio_info in class_infos):,.0f}",
        ]
        for label, class_infos in _group_by_class(clips, audio_infos).items()
    ]
    return format_table([["Class", "Rates", "Median bandwidth, Hz"], *rows])


def _format_class_durations(clips: Sequence[Clip], audio_infos: Sequence[AudioInfo]) -> str:
    classes = _group_by_class(clips, audio_infos)
    durations = {label: [audio_info.seconds for audio_info in class_infos] for label, class_infos in classes.items()}
    return _format_durations("Clips", durations)


def _format_durations(unit: str, durations: Mapping[str, Sequence[float]]) -> str:
    rows = [
        [
            label,
            f"{len(seconds):,}",
            *(f"{statistic(seconds):,.2f}" for statistic in (min, statistics.median, max, sum)),
        ]
        for label, seconds in durations.items()
    ]
    return format_table([["Class", unit, "Shortest, s", "Median, s", "Longest, s", "Total, s"], *rows])


def _format_events(clips: Sequence[Clip]) -> str:
    events = group_by((event for clip in clips for event in clip.events or ()), lambda event: event.label)
    durations = {
        name: [event.end - event.start for event in events[name]] for name in list_classes(clips) if name in events
    }
    return _format_durations("Events", durations)


def _describe_multi_label(clips: Sequence[Clip], audio_infos: Sequence[AudioInfo]) -> list[str]:
    label_counts = Counter(min(len(clip.class_names), 2) for clip in clips if clip.is_labelled)
    lines = [
        f"Multi-label: {format_count(label_counts[0], 'clip')} without a class, {label_counts[1]:,} with one, "
        f"{label_counts[2]:,} with several."
    ]
    annotated = [
        (clip.events, info.seconds) for clip, info in zip(clips, audio_infos, strict=True) if clip.events is not None
    ]
    if annotated:
        event_seconds = sum(_measure_union(events) for events, _ in annotated)
        seconds = sum(seconds for _, seconds in annotated)
        lines.append(
            f"Fully annotated: {format_count(len(annotated), 'clip')}, {seconds:,.0f} s. "
            f"The {1 - event_seconds / seconds:.0%} outside all events is negative examples."
        )
        if untimed_count := sum(bool(clip.labels) and clip.events is None and not clip.end for clip in clips):
            lines.append(
                f"Labelled without times, so every window is a positive example: {format_count(untimed_count, 'clip')}."
            )
    elif not label_counts[0] and not lacks_background(clips):
        lines.append("No clip is labelled `none`, so a model cannot learn to reject background.")
    return lines


def _measure_union(events: Sequence[Event]) -> float:
    """Return the seconds that at least one of `events` covers."""
    seconds = covered_until = 0.0
    for event in sorted(events, key=lambda event: event.start):
        seconds += max(0.0, event.end - max(event.start, covered_until))
        covered_until = max(covered_until, event.end)
    return seconds


def _format_folds(folds: Folds) -> str:
    rows = [
        [str(fold), *(f"{(partitions == partition).sum():,}" for partition in Partition)]
        for fold, partitions in zip(folds.numbers, folds.partitions, strict=True)
    ]
    return format_table([["Fold", *(partition.name.capitalize() for partition in Partition)], *rows])


def _count_short_segments(clips: Sequence[Clip], window_seconds: float) -> int:
    return sum(is_short_segment(clip, window_seconds) for clip in clips)


def _list_notes(clips: Sequence[Clip], folds: Folds) -> list[str]:
    groups = {clip.group for clip in clips if clip.is_labelled and clip.group}
    notes = [f"The labelled clips are in {format_count(len(groups), 'group')}."] if groups else []
    if not groups and not any(clip.fold is not None or clip.split for clip in clips):
        notes.append("No clip has a group, so one site or speaker may be in both training and test.")
    if lacks_background(clips):
        notes.append(NO_BACKGROUND_NOTE)
    if all(clip.is_labelled for clip in clips):
        notes.append("No clip is unlabelled, so methods can learn only from the clips whose labels a budget hides.")
    return notes + folds.notes


def _find_problems(clips: Sequence[Clip], audio_infos: Sequence[AudioInfo], folds: Folds) -> list[str]:
    digest_counts = Counter(audio_info.digest for audio_info in audio_infos if audio_info.digest)
    duplicates = folds.relations.duplicates.tolist()
    duplicate_counts = Counter(filter(None, duplicates))
    clips_by_problem = {
        "Silent clips": [
            clip
            for clip, audio_info in zip(clips, audio_infos, strict=True)
            if not audio_info.digest and not audio_info.is_skipped
        ],
        f"Segments under {MIN_SECONDS} s": [clip for clip in clips if clip.end and clip.end - clip.start < MIN_SECONDS],
        "Clips whose audio occurs more than once": [
            clip
            for clip, audio_info, code in zip(clips, audio_infos, duplicates, strict=True)
            if digest_counts[audio_info.digest] > 1 or (duplicate_counts[code] > 1 and not clip.end)
        ],
    }
    problems = [
        f"{problem}: {len(affected_clips):,}, such as {'; '.join(sorted(map(str, affected_clips))[:MAX_CLIPS_SHOWN])}"
        for problem, affected_clips in clips_by_problem.items()
        if affected_clips
    ]
    problems += format_file_notes(clips, audio_infos)
    labels = set(list_classes(clips))
    for fold, partitions in zip(folds.numbers, folds.partitions, strict=True):
        training_labels = {
            name
            for clip, partition in zip(clips, partitions.tolist(), strict=True)
            if partition == Partition.TRAIN
            for name in clip.class_names
        }
        if missing_labels := sorted(labels - training_labels):
            problems.append(f"Fold {fold} has no training clip of: {', '.join(missing_labels)}")
    return problems


def print_report(dataset: Dataset, settings: Settings) -> None:
    """Print the dataset's sample rates, classes, folds and problems, given the default recipe's `settings`."""
    if dataset.source == "user" and (path := Path(dataset.origin)).is_file():
        print(format_column_mapping(path, TAGGING_FORMAT))
    clip_index = dataset.load_clip_index()
    with error_context(dataset.origin):
        audio_infos = scan_audio(clip_index)
        check_event_times(clip_index.clips, [audio_info.seconds for audio_info in audio_infos])
        folds = make_folds(clip_index, dataset.folds, audio_infos, is_corpus=dataset.source == "corpus")
        frontend = resolve_frontend(
            build_dataclass(FeatureSettings, settings), clip_index, is_corpus=dataset.source == "corpus"
        )
        folds = withhold_narrowband_clips(folds, clip_index, audio_infos, frontend)
    band_suffix = f", up to {frontend.max_frequency:,.0f} Hz" if frontend.max_frequency else ""
    print(f"Rates: {_format_rates(audio_infos)}")
    hop_suffix = f", one every {frontend.window_hop_seconds:g} s" if frontend.window_hop else ""
    print(
        f"Features (quick): windows of {frontend.seconds:g} s at {frontend.sample_rate:,} Hz{band_suffix}{hop_suffix}"
    )
    if dataset.source == "user" and (short_count := _count_short_segments(clip_index.clips, frontend.seconds)):
        padded_count = _count_short_segments(
            widen_segments(clip_index.clips, frontend.seconds, folds), frontend.seconds
        )
        print(
            f"Segments shorter than a window: {short_count - padded_count:,} widened from their recording, "
            f"{padded_count:,} padded for lack of context."
        )
    if dataset.is_multi_label:
        print(*_describe_multi_label(clip_index.clips, audio_infos), sep="\n")
    if "events" in dataset.capabilities:
        print("", _format_events(clip_index.clips), sep="\n")
    problems = [
        *filter(None, [VERIFICATION_NOTES.get(dataset.verification or "")]),
        *_find_problems(clip_index.clips, audio_infos, folds),
    ]
    print(
        "",
        _format_class_durations(clip_index.clips, audio_infos),
        "",
        _format_class_rates(clip_index.clips, audio_infos),
        sep="\n",
    )
    print("", _format_folds(folds), "", *_list_notes(clip_index.clips, folds), sep="\n")
    print("\n  ".join(["Problems:", *problems]) if problems else "No problems found.")
