"""The base class of method plugins."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from semibreve.core.config import DEFAULT_TRACK
from semibreve.core.errors import SemibreveError
from semibreve.training.scalar_logger import ScalarLogger

type LossTerms = dict[str, Tensor]


class NetworkSource(Protocol):
    @property
    def network(self) -> Callable[..., nn.Module]: ...


@dataclass(frozen=True)
class PoolPass:
    """The result of a pass over the whole pool.

    Row `i` is pool entry `i`, as in `batch.pool_index`, for `i` below `task.pool_size`. If the recipe keeps the
    labelled clips out of the pool, their windows follow.
    """

    #: What `Method.predict_pool` returned, concatenated: a tensor or a tuple of tensors, each of shape `(rows, ...)`.
    outputs: Any
    #: The class index of each labelled row, and -1 for every other row, shape `(rows,)`. On multi-label data:
    #: 1 (present), 0 (absent) or -1 (unknown), shape `(rows, num_classes)`.
    labels: Tensor


class Method(nn.Module):
    """A learning algorithm: its loss and its predictor. Its settings are the keyword-only arguments of `__init__`.

    Keep all state in parameters, buffers and submodules: a checkpoint holds only the `state_dict`, and the state of
    the `torch.optim` optimizers and schedulers that `__init__` assigns to attributes. The method steps those itself.
    """

    #: The display name on the leaderboard. It is not inherited, and not part of a run's key.
    title: ClassVar[str] = ""
    track: ClassVar[str] = DEFAULT_TRACK
    #: For tagging, whether it also trains on multi-label data. It is not inherited, and not part of a run's key.
    multi_label: ClassVar[bool] = False
    #: For enhancement, the targets that a batch holds besides the noisy signal: `clean`, `text`, or both.
    needs: ClassVar[Sequence[str]] = []
    #: Run dependencies by name, each with its `method` and settings. `task.teacher(name)` returns its network.
    teachers: ClassVar[Mapping[str, Mapping[str, object]]] = {}
    #: For tagging, the augmented views of a batch's `labelled` and `unlabelled` clips: `plain`, `weak` or `strong`.
    views: ClassVar[Mapping[str, Sequence[str]]] = {"labelled": ["strong"]}
    #: The number of independently sampled labelled batches in a step. They are concatenated along the batch axis.
    labelled_batches: ClassVar[int] = 1
    #: The number of steps between calls of `before_round`. With None, the whole run is one round.
    round_steps: int | None = None
    #: Set by the trainer while the method trains.
    scalar_logger: ScalarLogger | None = None

    def __init__(self, task: NetworkSource, *network_args: object) -> None:
        """Set `self.network` to `task.network(*network_args)`. Only some tracks take `network_args`."""
        super().__init__()
        self.task: Any = task
        self.network: Any = task.network(*network_args)

    def loss(self, batch: Any, progress: Tensor) -> LossTerms | Iterator[LossTerms]:
        """Return the weighted loss terms for `batch`, as scalar tensors by name. Their sum is minimised.

        `progress` is a scalar tensor in [0, 1): the step divided by the step count. Dicts that share no forward
        pass can be yielded one at a time, so that only one autograd graph is in memory.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch, progress)")

    def after_step(self) -> None:
        """Hook called under `torch.no_grad()` after each optimizer step, for example to update an EMA teacher."""

    def before_round(self, pool: Any, progress: Tensor) -> None:
        """Periodic hook, called under `torch.no_grad()` before step 0 and then every `round_steps` steps.

        `pool` is a `PoolPass` if the method defines `predict_pool`, and None otherwise. The hook runs outside the
        CUDA graph, so it may synchronise with the host. Its time counts as training time.
        """

    def predict_pool(self, inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        """For tagging: map a chunk of the pool to tensors of shape `(batch, ...)`, for `before_round`.

        `inputs` are whole windows without augmentation, shape `(batch, time, n_mels)`. It is called in evaluation
        mode, under `torch.no_grad()`.
        """
        raise NotImplementedError

    def get_parameter_groups(self) -> Sequence[Mapping[str, Any]]:
        """Return dicts of `params` with their `learning_rate_scale` or `weight_decay`. Others keep the recipe's."""
        return []

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the scalar `value` to the curve `name`, without a host synchronisation.

        Each curve point holds the mean of the finite values since the previous point. Outside training it is a no-op.
        """
        if self.scalar_logger:
            self.scalar_logger.update(name, value)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the predictions that are evaluated and exported.

        For tagging, `inputs` has shape `(batch, time, n_mels)`, and the result is logits of shape `(batch, classes)`.
        """
        outputs: Tensor = self.network(inputs)
        return outputs


def is_overridden(method: Method, hook_name: str) -> bool:
    return getattr(type(method), hook_name) is not getattr(Method, hook_name)


def locate_function(function: Callable[..., object]) -> str:
    """Return the `path:line` of the definition of `function`, inside any decorators."""
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def iterate_loss_terms(method: Method, batch: Any, progress: Tensor) -> Iterator[LossTerms]:
    """Yield each dict that `method.loss` returns or yields, after validating that it holds scalar tensors."""
    loss = method.loss(batch, progress)
    for loss_terms in loss if isinstance(loss, Iterator) else [loss]:
        if (
            not isinstance(loss_terms, dict)
            or not loss_terms
            or any(getattr(term, "ndim", 1) for term in loss_terms.values())
        ):
            raise SemibreveError(
                f"{locate_function(method.loss)}: "
                'loss() must return named scalar tensors, such as {"supervised": loss}.'
            )
        yield loss_terms


def accumulate_gradients(method: Method, batch: Any, progress: Tensor) -> LossTerms:
    """Backpropagate the loss of `batch` into the parameters' `.grad`, and return the detached loss terms."""
    detached_terms: LossTerms = {}
    for loss_terms in iterate_loss_terms(method, batch, progress):
        first_term, *other_terms = loss_terms.values()
        sum(other_terms, first_term).backward()
        for name, term in loss_terms.items():
            detached_terms[name] = detached_terms[name] + term.detach() if name in detached_terms else term.detach()
    return detached_terms
