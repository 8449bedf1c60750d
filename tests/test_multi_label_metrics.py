"""Detections, metrics and thresholds, against worked examples and brute-force references."""

from itertools import permutations

import numpy as np
import pytest

from semibreve.features.store import EVENT
from semibreve.tracks.tagging.detections import DETECTION, WindowScores, decode_detections
from semibreve.tracks.tagging.multi_label_scoring import ScoredClip, match_detections, score_clips
from semibreve.tracks.tagging.thresholds import select_thresholds


def make_clip(probabilities, events, window_seconds=1.0):
    """`events` are (class index, start, end). Windows overlap by half, and end with the clip."""
    probabilities = np.array(probabilities, np.float32).reshape(len(probabilities), -1)
    scores = WindowScores(
        probabilities, window_seconds, window_seconds / 2, (len(probabilities) + 1) * window_seconds / 2
    )
    records = np.array([(0, *event) for event in events], EVENT)
    return ScoredClip(scores, np.isin(range(probabilities.shape[1]), records["label"]), records)


def make_tagged_clip(probabilities, is_present):
    return ScoredClip(WindowScores(np.atleast_2d(probabilities), 1, 0.5, 1), np.array(is_present, bool), None)


def compute_average_precision(targets, scores):
    """The mean over positives of the precision among all that score at least as high."""
    return np.mean([targets[scores >= score].mean() for score in scores[targets]])


def can_match(detection, event):
    widened = [(min(a, (a + b - 1) / 2), max(b, (a + b + 1) / 2)) for a, b in (detection, event)]
    starts, ends = zip(*widened, strict=True)
    has_overlap = detection[0] <= event[1] and event[0] <= detection[1]
    return has_overlap and (min(ends) - max(starts)) / (max(ends) - min(starts)) >= 0.3


def count_matches(detections, events):
    fewer, more = sorted([detections, events], key=len)
    return max(sum(map(can_match, fewer, order, strict=True)) for order in permutations(more, len(fewer)))


def test_runs_of_windows_become_detections_of_at_least_one_window():
    probabilities = np.zeros((19, 2))
    probabilities[[0, 4, 8, 9, 10, 11], 0] = [0.5, 0.75, 0.5, 1, 0.5, 0.5]
    probabilities[[2, 18], 1] = [0.5, 0.75]
    detections = decode_detections(WindowScores(probabilities, 1, 0.5, 9.75), [0.5, 0.75])
    assert detections.tolist() == [(0, 0, 1, 0.5), (0, 2, 3, 0.75), (0, 4.25, 6.25, 1), (1, 9, 9.75, 0.75)]
    assert not len(decode_detections(WindowScores(probabilities[:0], 1, 0.5, 0), 0.5))


@pytest.mark.parametrize("seed", range(5))
def test_timed_metrics_match_a_brute_force_calculation(seed):
    generator = np.random.default_rng(seed)
    thresholds = np.array([0.7, 0.8])
    clips = []
    for _ in range(4):
        starts = generator.uniform(0, 6, 5)
        events = zip(generator.integers(0, 2, 5), starts, starts + generator.uniform(0.1, 2, 5), strict=True)
        clips.append(make_clip(generator.integers(0, 9, (15, 2)) / 8, list(events)))
    metrics = score_clips(clips, thresholds, ["a", "b"]).metrics

    precisions, f1_scores, event_f1_scores = [], [], []
    false_alarm_count = 0
    for label, threshold in enumerate(thresholds):
        targets, scores = [], []
        match_count = total_count = 0
        for clip in clips:
            events = clip.events[clip.events["label"] == label][["start", "end"]].tolist()
            for second in range(8):
                targets.append(any(start < second + 1 and end > second for start, end in events))
                # The windows that are centred on the segment's start, middle and end.
                scores.append(clip.scores.probabilities[max(0, 2 * second - 1) : 2 * second + 2, label].max())
            detections = decode_detections(clip.scores, thresholds)
            detections = detections[detections["label"] == label][["start", "end"]].tolist()
            clip_match_count = count_matches(detections, events)
            match_count += clip_match_count
            total_count += len(detections) + len(events)
            false_alarm_count += len(detections) - clip_match_count
        targets, scores = np.array(targets), np.array(scores)
        precisions.append(compute_average_precision(targets, scores))
        f1_scores.append(2 * targets[scores >= threshold].sum() / (targets.sum() + (scores >= threshold).sum()))
        event_f1_scores.append(2 * match_count / total_count)
    assert metrics == pytest.approx(
        {
            "map": np.mean(precisions),
            "macro_f1": np.mean(f1_scores),
            "event_f1": np.mean(event_f1_scores),
            "false_alarms_per_hour": false_alarm_count * 3600 / 32,
        }
    )
    assert 0 < metrics["event_f1"] < 1


def test_clip_metrics_take_the_highest_window_and_count_a_class_that_is_only_predicted():
    clips = [
        make_tagged_clip([[0.1, 0.6, 0], [0.9, 0.1, 0]], [1, 0, 0]),
        make_tagged_clip([0.7, 0.1, 0], [0, 0, 0]),
        make_tagged_clip([0.2, 0.1, 0], [1, 0, 0]),
    ]
    metrics = score_clips(clips, 0.5, ["a", "b", "c"]).metrics
    assert metrics == pytest.approx({"map": (1 + 2 / 3) / 2, "macro_f1": (0.5 + 0) / 2})


def test_an_endless_detection_matches_nothing_and_is_many_false_alarms():
    events = [(0, start, start + 1) for start in range(2, 60, 6)]
    evaluation = score_clips([make_clip(np.ones(119), events)], 0.5, ["owl"])
    assert evaluation.status == "collapsed"
    assert evaluation.metrics == pytest.approx(
        {"map": 1 / 6, "macro_f1": 2 / 7, "event_f1": 0, "false_alarms_per_hour": 360}
    )


def test_matching_is_one_to_one_within_a_class_and_needs_an_overlap():
    events = np.array([(0, 0, 1, 3), (0, 0, 10, 10.1), (0, 0, 20, 20.1), (0, 0, 30, 31)], EVENT)
    detections = [(0, 1, 2, 1), (0, 2, 3, 1), (0, 9.8, 10.3, 1), (0, 20.2, 20.7, 1), (1, 30, 31, 1)]
    is_matched = match_detections(np.array(detections, DETECTION), events).tolist()
    assert sorted(is_matched[:2]) + is_matched[2:] == [False, True, True, False, False]


def test_pure_background_has_only_a_false_alarm_rate():
    evaluation = score_clips([make_clip([0, 1, 0], [])], 0.5, ["owl"])
    assert evaluation.metrics == {"false_alarms_per_hour": 1800}


def test_a_threshold_leaves_the_default_only_on_enough_evidence():
    def select(clip_count):
        pair = [make_tagged_clip([0.9, 0.32], [1, 1]), make_tagged_clip([0.72, 0.1], [0, 0])]
        return select_thresholds(pair * clip_count + [make_tagged_clip([0.9, 0.1], [1, 0])] * 4).tolist()

    assert select(1) == [0.5, 0.5]
    assert select(10) == [0.3, 0.3]
    assert select(30) == [0.75, 0.3]


def test_a_threshold_for_timed_labels_removes_false_alarms():
    probabilities = np.tile([0, 0, 0.9, 0, 0, 0.62, 0, 0], 10)
    events = [(0, start + 0.2, start + 0.8) for start in range(1, 40, 4)]
    assert select_thresholds([make_clip(probabilities, events)]).tolist() == [0.65]
