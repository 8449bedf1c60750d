"""The trained networks of a tagging run's teachers."""

import io
import pickle
from dataclasses import dataclass

import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import is_valid_zip
from semibreve.core.paths import WEIGHTS
from semibreve.tracks.base import RunContext
from semibreve.tracks.tagging.networks import Network, NetworkConfig

NETWORK_PREFIX = "network."


@dataclass(frozen=True)
class TrainedNetwork:
    """A finished run's `self.network`. It references no file, because that run's directory holds test scores."""

    config: NetworkConfig
    weights: dict[str, Tensor]

    def build_network(self) -> Network:
        network = Network(self.config)
        try:
            network.load_state_dict(self.weights)
        except RuntimeError:
            raise ValueError(
                f"The teacher's self.network does not have the layers of its recipe's network, {self.config.name}."
            ) from None
        return network


def load_teacher(student: RunContext, teacher: RunContext, config: NetworkConfig) -> TrainedNetwork:
    """Read the final weights of the run `teacher`, whose network `config` describes."""
    if teacher.split_path != student.split_path:
        raise SemibreveError(
            f"The teacher in {teacher.output_directory} was not trained on its student's features and split."
        )
    path = teacher.output_directory / WEIGHTS
    error = SemibreveError(f"{path} is missing or damaged. Delete its directory to train the teacher again.")
    # `torch.load` does not verify the archive's CRCs.
    if not path.exists() or not is_valid_zip(content := path.read_bytes()):
        raise error
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise error from None
    weights = {
        name.removeprefix(NETWORK_PREFIX): value for name, value in state.items() if name.startswith(NETWORK_PREFIX)
    }
    return TrainedNetwork(config, weights)
