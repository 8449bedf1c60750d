"""The active learning query strategies. Each makes a shortlist of windows, then applies k-means for diversity."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from semibreve.data.segments import is_background
from semibreve.features.store import FeatureStore
from semibreve.tracks.tagging.model_file import StoredModel
from semibreve.tracks.tagging.thresholds import DEFAULT_THRESHOLD
from semibreve.tracks.tagging.windows import WindowLoader

# The shortlist is large, because in long recordings the most uncertain windows may all be the same silence.
SHORTLIST_FRACTION = 0.25
SHORTLIST_SIZE_PER_QUERY = 10
MAX_SHORTLIST_SIZE = 20_000
EVENT_SHORTLIST_SIZE_PER_QUERY = 3
KMEANS_ITERATIONS = 10
# Two likely events of one clip start at least this many window lengths apart.
MIN_EVENT_DISTANCE = 2
# A peak suppresses the rest of its detection up to this far from it.
MAX_EVENT_RADIUS_SECONDS = 5


def _select_cluster_representatives(points: Tensor, count: int) -> Tensor:
    """Cluster `points` `(n, dim)` by k-means with farthest-point initialisation.

    Return the `count` distinct indices of the points nearest the centroids, in ascending order.
    """
    initial_indices = [0]
    distances = torch.full((len(points),), torch.inf)
    while len(initial_indices) < count:
        distances = distances.minimum((points - points[initial_indices[-1]]).norm(dim=1))
        initial_indices.append(int(distances.argmax()))
    centroids = points[initial_indices]
    for _ in range(KMEANS_ITERATIONS):
        assignments = torch.cdist(points, centroids).argmin(1, keepdim=True).expand_as(points)
        centroids = centroids.scatter_reduce(0, assignments, points, "mean", include_self=False)
    is_selected = torch.zeros(len(points), dtype=torch.bool)
    for centroid_distances in torch.cdist(centroids, points):
        is_selected[centroid_distances.masked_fill(is_selected, torch.inf).argmin()] = True
    return is_selected.nonzero().flatten()


def _compute_probabilities(model: StoredModel, window_loader: WindowLoader, windows: np.ndarray) -> Tensor:
    return torch.cat([model.compute_probabilities(chunk) for chunk in window_loader.iterate_chunks(windows)])


def _select_diverse_windows(
    model: StoredModel, window_loader: WindowLoader, windows: np.ndarray, count: int
) -> np.ndarray:
    """Return the ascending indices into `windows` of up to `count` whose embeddings represent them all."""
    chunks = window_loader.iterate_chunks(windows)
    embeddings = functional.normalize(torch.cat([model.run_graph("embeddings", chunk) for chunk in chunks]))
    return _select_cluster_representatives(embeddings, min(count, len(windows))).numpy()


def select_uncertain_windows(
    model: StoredModel, store: FeatureStore, candidates: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select up to `count` of the window indices in `candidates`, by margin sampling.

    The shortlist has the smallest margins between the top two class probabilities. Returns the window indices,
    smallest margin first, and their predicted class indices.
    """
    window_loader = WindowLoader(store, torch.device("cpu"))
    probabilities = _compute_probabilities(model, window_loader, candidates)
    top1, top2 = probabilities.topk(2).values.T
    shortlist_size = min(
        max(round(SHORTLIST_FRACTION * len(candidates)), SHORTLIST_SIZE_PER_QUERY * count), MAX_SHORTLIST_SIZE
    )
    shortlist = (top1 - top2).argsort(stable=True)[:shortlist_size].numpy()
    selected = shortlist[_select_diverse_windows(model, window_loader, candidates[shortlist], count)]
    return candidates[selected], probabilities[selected].argmax(1).numpy()


def _find_peaks(store: FeatureStore, windows: np.ndarray, margins: np.ndarray, min_count: int) -> np.ndarray:
    """Non-maximum suppression: return indices into the ascending `windows`, by descending `margins` over a threshold.

    A negative margin is taken only to reach `min_count`.
    """
    hop_seconds = store.frontend.window_hop_seconds
    radius = math.ceil(MIN_EVENT_DISTANCE * store.frontend.seconds / hop_seconds - 1e-9) - 1
    event_radius = max(radius, round(MAX_EVENT_RADIUS_SECONDS / hop_seconds))
    # With a gap between clips, a peak suppresses only windows of its own.
    positions = windows + radius * np.searchsorted(store.offsets, windows, "right")
    is_detected = margins >= 0
    continues_detection = is_detected[1:] & is_detected[:-1] & (np.diff(positions) == 1)
    detection_indices = np.append(0, np.cumsum(~continues_detection))
    is_suppressed = np.zeros(len(windows), bool)
    peaks: list[int] = []
    for index in np.argsort(-margins, stable=True):
        if not is_detected[index] and len(peaks) >= min_count:
            break
        if not is_suppressed[index]:
            peaks.append(index)
            nearby = slice(max(0, index - event_radius), index + event_radius + 1)
            is_suppressed[nearby] |= detection_indices[nearby] == detection_indices[index]
            is_suppressed[nearby] |= np.abs(positions[nearby] - positions[index]) <= radius
    return np.array(peaks)


def select_likely_events(
    model: StoredModel, store: FeatureStore, candidates: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select up to `count` of the window indices in `candidates`, from a pool that is mostly background.

    The shortlist has the peaks above a class's threshold, and takes the classes in turn so that rare ones are in it.
    Returns the window indices, likeliest first, and their predicted class indices.
    """
    window_loader = WindowLoader(store, torch.device("cpu"))
    thresholds = model.thresholds or [np.inf if is_background([name]) else DEFAULT_THRESHOLD for name in model.classes]
    class_margins = _compute_probabilities(model, window_loader, candidates).numpy() - np.float32(thresholds)
    labels = class_margins.argmax(1)
    peaks = _find_peaks(store, candidates, class_margins.max(1), count)
    class_ranks = np.empty(len(peaks), int)
    for label in np.unique(labels[peaks]):
        is_member = labels[peaks] == label
        class_ranks[is_member] = np.arange(is_member.sum())
    shortlist = peaks[np.sort(class_ranks.argsort(stable=True)[: EVENT_SHORTLIST_SIZE_PER_QUERY * count])]
    selected = shortlist[_select_diverse_windows(model, window_loader, candidates[shortlist], count)]
    return candidates[selected], labels[selected]
