"""A pretrained ASR model for the word error rate. It requires the `pretrained` extra."""

import numpy as np
import torch

from semibreve.features.backbone import load_pretrained_model
from semibreve.features.encoders import ENCODERS
from semibreve.features.speech_store import SAMPLE_RATE


class WordRecogniser:
    def __init__(self, name: str, device: torch.device) -> None:
        source = ENCODERS[name].source
        revision = ENCODERS[name].revision
        self.processor, model = load_pretrained_model(source, revision, "AutoProcessor", "AutoModelForCTC")
        self.model = model.to(device)
        self.device = device

    @torch.no_grad()
    def __call__(self, samples: np.ndarray) -> str:
        """Return the greedy transcript of a 16 kHz waveform `(samples,)`."""
        inputs = self.processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values.to(self.device)
        return str(self.processor.batch_decode(self.model(inputs).logits.argmax(2))[0])
