"""Labels each point of a scatter plot beside its marker, without leader lines."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from semibreve.leaderboard.drawing import FONT_SIZE, Point, Text, estimate_text_width

# Markers that are closer than this share a label.
CLUSTER_RADIUS = 8
MARKER_CLEARANCE = 4.5
LABEL_OFFSET = 6


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def intersects(self, other: Box) -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )

    def contains(self, other: Box) -> bool:
        is_within_width = self.left <= other.left and other.right <= self.right
        return is_within_width and self.top <= other.top and other.bottom <= self.bottom

    def get_distance(self, point: Point) -> float:
        x, y = point
        return math.hypot(max(self.left - x, 0, x - self.right), max(self.top - y, 0, y - self.bottom))


def _generate_boxes(point: Point, text: str) -> Iterator[tuple[Box, Text]]:
    """The positions for `text` around `point`, best first. Error bars are vertical, so the sides come first."""
    x, y = point
    width = estimate_text_width(text)
    for y_offset in (0, -4, 4, -8, 8):
        top = y + y_offset - FONT_SIZE / 2
        baseline = top + FONT_SIZE - 2
        left = x + LABEL_OFFSET
        yield Box(left, top, left + width, top + FONT_SIZE), Text(left, baseline, text)
        right = x - LABEL_OFFSET
        yield Box(right - width, top, right, top + FONT_SIZE), Text(right, baseline, text, "end")
    for top in (y - LABEL_OFFSET - FONT_SIZE, y + LABEL_OFFSET):
        yield Box(x - width / 2, top, x + width / 2, top + FONT_SIZE), Text(x, top + FONT_SIZE - 2, text, "middle")


class _Labeller:
    def __init__(self, points: Sequence[Point], bounds: Box, obstacles: Sequence[Box]) -> None:
        self.obstacles = obstacles
        self.points = points
        self.bounds = bounds
        self.boxes: list[Box] = []
        self.texts: list[Text] = []

    def try_place(self, indices: Sequence[int], text: str, clearance: float) -> bool:
        """Place `text` beside the points `indices`, at least `clearance` pixels from every other point."""
        candidates = [candidate for index in indices for candidate in _generate_boxes(self.points[index], text)]
        for box, label in sorted(candidates, key=lambda candidate: any(map(candidate[0].intersects, self.obstacles))):
            padded = Box(box.left - 3, box.top - 1, box.right + 3, box.bottom + 1)
            if not self.bounds.contains(box) or any(map(padded.intersects, self.boxes)):
                continue
            distances = enumerate(map(box.get_distance, self.points))
            if all(distance >= (MARKER_CLEARANCE if i in indices else clearance) for i, distance in distances):
                self.boxes.append(box)
                self.texts.append(label)
                return True
        return False


def _cluster_points(points: Sequence[Point]) -> list[list[int]]:
    clusters: list[list[int]] = []
    for index, point in enumerate(points):
        cluster = next((item for item in clusters if math.dist(points[item[0]], point) < CLUSTER_RADIUS), None)
        if cluster is None:
            clusters.append([index])
        else:
            cluster.append(index)
    return clusters


def place_labels(
    points: Sequence[Point], names: Sequence[str], bounds: Box, obstacles: Sequence[Box] = ()
) -> tuple[list[Text], list[str]]:
    """Return the labels of `points` within `bounds`, and the lines of a key. Earlier points have priority.

    A point gets its name if that fits where it cannot be taken for another point's. Otherwise it gets a number, which
    the key explains. If no number fits either, the key locates it by the nearest label. A label avoids `obstacles`
    where it can.
    """
    clusters = _cluster_points(points)
    labeller = _Labeller(points, bounds, obstacles)
    labels: dict[int, str] = {}
    unnamed = []
    for cluster in clusters:
        text = ", ".join(names[index] for index in cluster)
        if labeller.try_place(cluster, text, 2.2 * LABEL_OFFSET):
            labels[cluster[0]] = text
        else:
            unnamed.append(cluster)
    key_lines: list[str] = []
    unlabelled = []
    for cluster in unnamed:
        number = str(len(key_lines) + 1)
        if any(labeller.try_place(cluster, number, gap) for gap in (1.6 * LABEL_OFFSET, LABEL_OFFSET + 1)):
            labels[cluster[0]] = number
            key_lines.append(f"{number}: {', '.join(names[index] for index in cluster)}")
        else:
            unlabelled.append(cluster)
    for cluster in unlabelled:
        nearest = min(labels, key=lambda index: math.dist(points[index], points[cluster[0]]), default=None)
        location = "Unlabelled" if nearest is None else f"Next to {labels[nearest]}"
        key_lines.append(f"{location}: {', '.join(names[index] for index in cluster)}")
    return labeller.texts, key_lines
