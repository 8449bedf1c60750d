"""The embeddings of a pretrained encoder, which are cached with the samples as targets for distillation."""

import math
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm

from semibreve.core.config import Settings
from semibreve.data.dataset import Dataset
from semibreve.features.backbone import Backbone
from semibreve.features.encoders import read_encoder_spec
from semibreve.features.pretrained import run_processor
from semibreve.features.speech_extraction import write_samples
from semibreve.features.speech_store import SAMPLE_RATE
from semibreve.tracks.reading.stream import SAMPLES_PER_FRAME
from semibreve.training.hardware import choose_hardware, isolate_torch_state

# The layer whose output is used, as a fraction of the encoder's depth. The last ones are specialised to its own task.
DEPTH_FRACTION = 2 / 3


class TeacherEmbedder:
    def __init__(self, pinned_name: str, *, bf16: bool) -> None:
        spec = read_encoder_spec(pinned_name)
        self.backbone = Backbone(spec.source, spec.revision)
        model = self.backbone.model
        layers = getattr(model, "encoder", model).layers
        del layers[math.ceil(DEPTH_FRACTION * len(layers)) :]
        self.max_chunk_frames = int(spec.max_seconds * SAMPLE_RATE) // SAMPLES_PER_FRAME
        self.bf16 = bf16

    @torch.no_grad()
    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Map shape `(samples,)` to layer-normalised embeddings `(frames, width)`, at the recogniser's frame rate."""
        padded = np.pad(samples.astype(np.float32), (0, -len(samples) % SAMPLES_PER_FRAME))
        frames = torch.from_numpy(padded).view(-1, SAMPLES_PER_FRAME)
        embeddings = []
        for chunk in frames.tensor_split(math.ceil(len(frames) / self.max_chunk_frames)):
            inputs = run_processor(self.backbone.processor, chunk.reshape(1, -1), SAMPLE_RATE)
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
                hidden = self.backbone.compute_hidden_states(inputs)[-1][0]
            embeddings.append(functional.adaptive_avg_pool1d(hidden.float().T, len(chunk)).T)
        return functional.layer_norm(torch.cat(embeddings), [self.backbone.width]).numpy()


def prepare_reading_features(dataset: Dataset, settings: Settings, directory: Path) -> None:
    """Write a `SpeechStore`, with the embeddings of any `teacher_encoder` in `settings`."""
    store = write_samples(dataset, directory)
    if encoder := settings["teacher_encoder"]:
        with isolate_torch_state("cpu"), tqdm(desc="Embedding", unit=" utterances", disable=None, leave=False) as bar:
            hardware = choose_hardware("cpu", "auto", int(settings["threads"] or 1))
            embedder = TeacherEmbedder(str(encoder), bf16=hardware.bf16)

            def embed_utterance(samples: np.ndarray) -> np.ndarray:
                bar.update()
                return embedder(samples)

            store = store.append_embeddings(embed_utterance)
    store.save()
