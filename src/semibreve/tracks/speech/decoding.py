"""CTC greedy decoding, forced alignment and goodness-of-pronunciation scores.

`log_probs` has shape `(frames, n_phones)`, and `prompt` is a sequence of phone IDs. All sums are in log space.
"""

from collections.abc import Sequence

import numpy as np

from semibreve.data.pronunciation import BLANK
from semibreve.tracks.speech.recogniser import FRAME_SECONDS

# Log-probabilities are clipped to this, which keeps cumulative sums precise.
MIN_LOG_PROB = -50.0
# Prompt positions scored per chunk, which bounds memory on a long prompt.
POSITIONS_PER_CHUNK = 32

#: CTC forward (or backward) variables, indexed `[frames consumed, phones emitted]`: the log-likelihood of the paths
#: that end in the last phone, and of those that end in a blank.
type Trellis = tuple[np.ndarray, np.ndarray]


def find_spike_frames(log_probs: np.ndarray) -> np.ndarray:
    """Return the indices of the frames at which greedy decoding emits a phone."""
    best_path = log_probs.argmax(1)
    return np.flatnonzero((best_path != BLANK) & (np.diff(best_path, prepend=BLANK) != 0))


def greedy_decode(log_probs: np.ndarray) -> list[int]:
    """Return the phone IDs of the best path, with repeats collapsed and blanks removed."""
    return list(log_probs[find_spike_frames(log_probs)].argmax(1).tolist())


def _accumulate_self_loop(entering: np.ndarray, emissions: np.ndarray) -> np.ndarray:
    """Sum the paths that enter a state and then take only its self-loop. Axis 0 is the number of frames consumed."""
    cumulative = emissions.cumsum(0)
    accumulated = cumulative + np.logaddexp.accumulate(entering[:-1] - cumulative + emissions, axis=0)
    return np.concatenate([np.full_like(entering[:1], -np.inf), accumulated])


def _compute_forward_variables(log_probs: np.ndarray, prompt: Sequence[int]) -> Trellis:
    """The CTC forward algorithm, vectorised over frames. Both arrays have shape `(frames + 1, len(prompt) + 1)`."""
    alpha_phone = np.full((len(log_probs) + 1, len(prompt) + 1), -np.inf)
    alpha_blank = alpha_phone.copy()
    alpha_blank[0, 0] = 0
    alpha_blank[1:, 0] = log_probs[:, BLANK].cumsum()
    for position, phone in enumerate(prompt):
        is_repeat = position and phone == prompt[position - 1]
        entering = (
            alpha_blank[:, position] if is_repeat else np.logaddexp(alpha_blank[:, position], alpha_phone[:, position])
        )
        alpha_phone[:, position + 1] = _accumulate_self_loop(entering, log_probs[:, phone])
        alpha_blank[:, position + 1] = _accumulate_self_loop(alpha_phone[:, position + 1], log_probs[:, BLANK])
    return alpha_phone, alpha_blank


def _clip_log_probs(log_probs: np.ndarray) -> np.ndarray:
    return np.asarray(log_probs.astype(np.float64).clip(min=MIN_LOG_PROB))


def compute_prefix_log_likelihoods(log_probs: np.ndarray, prompt: Sequence[int]) -> np.ndarray:
    """Return the CTC log-likelihood of each prefix of `prompt`, from the empty one: shape `(len(prompt) + 1,)`."""
    alpha_phone, alpha_blank = _compute_forward_variables(_clip_log_probs(log_probs), prompt)
    return np.asarray(np.logaddexp(alpha_phone[-1], alpha_blank[-1]))


def _log_sum_exp(values: np.ndarray, axis: int) -> np.ndarray:
    maximum = values.max(axis, keepdims=True).clip(min=-1e30)
    return np.asarray(np.log(np.exp(values - maximum).sum(axis) + 1e-300) + maximum.squeeze(axis))


def _compute_forward_backward(log_probs: np.ndarray, prompt: Sequence[int]) -> tuple[Trellis, Trellis]:
    """For each prompt position, return the forward variables of its prefix and the backward variables of its suffix."""
    alpha_phone, alpha_blank = _compute_forward_variables(log_probs, prompt)
    beta_phone, beta_blank = _compute_forward_variables(log_probs[::-1], prompt[::-1])
    return (alpha_phone[:, :-1], alpha_blank[:, :-1]), (beta_phone[::-1, -2::-1], beta_blank[::-1, -2::-1])


def _sum_transitions(trellis: Trellis, is_repeat: np.ndarray) -> np.ndarray:
    """Sum the paths that can connect to a candidate phone: shape `(frames + 1, positions, candidates)`.

    A repeated phone must be separated from its neighbour by a blank.
    """
    alpha_phone, alpha_blank = trellis
    return np.where(is_repeat, alpha_blank[..., None], np.logaddexp(alpha_phone, alpha_blank)[..., None])


def _get_adjacent_phones(prompt: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([BLANK, *prompt[:-1]])[:, None], np.array([*prompt[1:], BLANK])[:, None]


def align_phones(log_probs: np.ndarray, prompt: Sequence[int]) -> np.ndarray:
    """Forced alignment: return each phone's emission time in seconds, of shape `(len(prompt),)`.

    This is the end of the frame in which the phone most likely starts, which is when a streaming decoder outputs it.
    """
    clipped = _clip_log_probs(log_probs)
    phones = np.array(prompt)
    directions = zip(_compute_forward_backward(clipped, prompt), _get_adjacent_phones(prompt), strict=True)
    entering, leaving = (
        _sum_transitions(trellis, neighbours == phones[:, None])[..., 0] for trellis, neighbours in directions
    )
    starts = (entering + _accumulate_self_loop(leaving[::-1], clipped[::-1, phones])[::-1]).argmax(0)
    return np.asarray((np.maximum.accumulate(starts) + 1) * FRAME_SECONDS)


def compute_phone_scores(log_probs: np.ndarray, prompt: Sequence[int]) -> np.ndarray:
    """Return each phone's log-posterior given the rest of `prompt`, of shape `(len(prompt),)`.

    The alternatives are every substitution of that phone and its deletion. Their exact CTC likelihoods come from one
    forward and one backward pass.
    """
    clipped = _clip_log_probs(log_probs)
    candidates = np.arange(log_probs.shape[1])
    alpha, beta = _compute_forward_backward(clipped, prompt)
    previous, following = _get_adjacent_phones(prompt)
    chunks = []
    for start in range(0, len(prompt), POSITIONS_PER_CHUNK):
        chunk = slice(start, start + POSITIONS_PER_CHUNK)
        entering = _sum_transitions((alpha[0][:, chunk], alpha[1][:, chunk]), previous[chunk] == candidates)
        leaving = _sum_transitions((beta[0][:, chunk], beta[1][:, chunk]), following[chunk] == candidates)
        chunks.append(_log_sum_exp(_accumulate_self_loop(entering, clipped[:, None]) + leaving, 0))
    likelihoods = np.concatenate(chunks)
    # The blank's column holds the deletion, summed over the next phone's start frame, or taken at the final frame.
    deletions = _sum_transitions(alpha, previous == following)[..., 0]
    likelihoods[:, BLANK] = _log_sum_exp(deletions + beta[0], 0)
    likelihoods[-1, BLANK] = deletions[-1, -1]
    return np.asarray(likelihoods[np.arange(len(prompt)), prompt] - _log_sum_exp(likelihoods, 1))


def compute_word_spans(phone_times: np.ndarray, words: Sequence[Sequence[int]]) -> list[tuple[float, float]]:
    """Return each word's `(start, end)` in seconds, from the frame of its first phone to that of its last.

    `phone_times` comes from `align_phones`, and `words` holds each word's phone IDs.
    """
    ends = np.cumsum([len(word) for word in words]).tolist()
    times = phone_times.tolist()
    return [(times[end - len(word)] - FRAME_SECONDS, times[end - 1]) for word, end in zip(words, ends, strict=True)]
