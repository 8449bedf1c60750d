"""Periodic checkpointing, so that a crash or a signal loses at most one checkpoint interval."""

import io
import logging
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from semibreve.core.errors import StoppedError
from semibreve.core.fs import atomic_write, is_valid_zip
from semibreve.core.watchdog import DUPLICATE_SIGNAL_SECONDS, STOP_SIGNALS
from semibreve.training.hardware import is_out_of_memory
from semibreve.training.trainer import Trainer


def save_tensors(value: object, path: Path) -> None:
    """`torch.save` `value` to `path` atomically."""
    # Serialise to a buffer first: torch's file writer reports ENOSPC as an opaque RuntimeError.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Defer the first stop signal, so that the current step can finish. A second one raises `StoppedError`."""
    received_signals: list[int] = []
    first_signal_time = 0.0

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal first_signal_time
        if not received_signals:
            first_signal_time = time.monotonic()
            received_signals.append(signal_number)
        elif time.monotonic() - first_signal_time > DUPLICATE_SIGNAL_SECONDS:
            raise StoppedError(signal_number, is_saved=False)

    signal_numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _get_state_schema(state: object) -> object:
    """Return the top-level keys of `state` and the method's tensor shapes, or None if it is not a trainer state."""
    match state:
        case {"method": dict(tensors), **other_fields}:
            return set(other_fields), {name: getattr(value, "shape", None) for name, value in tensors.items()}
    return None


def _parse_checkpoint(content: bytes) -> Any:
    """Return the saved state, or None if `content` is corrupt. `torch.load` does not verify the archive's CRCs."""
    if not is_valid_zip(content):
        return None
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return None


def _resume_from_checkpoint(trainer: Trainer, path: Path, log: logging.Logger) -> None:
    """A read error propagates: the checkpoint may be intact, and training from step 0 would overwrite it."""
    try:
        state = _parse_checkpoint(path.read_bytes())
    except FileNotFoundError:
        return
    except OSError as error:
        error.filename = str(path)
        raise
    if _get_state_schema(state) == _get_state_schema(trainer.state_dict()):
        trainer.load_state_dict(state)
        log.info("Resuming from step %d of %d.", trainer.step, trainer.schedule.steps)
    else:
        log.warning("%s is corrupt, or from another version of Semibreve. Restarting from step 0.", path)


def _format_curve_point(point: dict[str, Any]) -> str:
    groups = (values for values in point.values() if isinstance(values, dict))
    return ", ".join(f"{name} {value}" for values in groups for name, value in values.items())


def train_with_checkpoints(
    trainer: Trainer, path: Path, interval_seconds: float, log: logging.Logger, on_step: Callable[[Trainer], int | None]
) -> None:
    """Train to the last step, resuming from the checkpoint at `path` and rewriting it every `interval_seconds`.

    On a stop signal, or when `on_step` returns a signal's number, save a checkpoint and raise `StoppedError`.
    """
    _resume_from_checkpoint(trainer, path, log)

    def should_pause() -> bool:
        if trainer.curve and trainer.curve[-1]["step"] == trainer.step:
            log.debug("Step %d: %s", trainer.step, _format_curve_point(trainer.curve[-1]))
        if signal_number := on_step(trainer):
            received_signals.append(signal_number)
        return bool(received_signals) or time.monotonic() >= deadline

    with defer_stop_signals() as received_signals:
        while not trainer.is_done:
            deadline = time.monotonic() + interval_seconds
            trainer.train_until(should_pause)
            if received_signals or not trainer.is_done:
                save_tensors(trainer.state_dict(), path)
                log.debug("Checkpoint at step %d.", trainer.step)
            if received_signals:
                raise StoppedError(received_signals[0])
