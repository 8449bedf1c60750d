"""The transformer of a pretrained encoder, for inputs of any length. It needs the `pretrained` extra."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from semibreve.core.errors import SemibreveError
from semibreve.features.encoders import AST_MODEL_TYPE, ENCODERS
from semibreve.features.hub import INSTALL_ADVICE, is_directory_revision, verify_directory

# Its output is never used, because the encoder's own masking is off.
UNUSED_WEIGHT_NAME = "masked_spec_embed"
AST_SPECIAL_TOKEN_COUNT = 2


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise SemibreveError(INSTALL_ADVICE) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_pretrained_model(
    source: str, revision: str | None, processor_class: str, model_class: str, **model_options: object
) -> tuple[Any, Any]:
    """Return the input processor and the fp32 model, in eval mode, of a Hugging Face repository or a directory.

    `processor_class` and `model_class` name classes in `transformers`, such as "AutoProcessor" and "AutoModel".
    Neither remote code nor pickled weights are ever loaded.
    """
    transformers = import_transformers()
    from safetensors import SafetensorError

    options: dict[str, object] = {"trust_remote_code": False}
    if revision and is_directory_revision(revision):
        verify_directory(source, revision)
    else:
        options["revision"] = revision
    try:
        processor = getattr(transformers, processor_class).from_pretrained(source, **options)
        model, report = getattr(transformers, model_class).from_pretrained(
            source, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options | model_options
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        if "model.safetensors" in reason:
            reason += " Pickled weights are not loaded: name a revision with safetensors, as in NAME@refs/pr/1."
        raise SemibreveError(f"{source} cannot be loaded: {reason}") from None
    # transformers initialises a missing weight randomly.
    if missing_names := [name for name in report["missing_keys"] if not name.endswith(UNUSED_WEIGHT_NAME)]:
        raise SemibreveError(f"{source} lacks {len(missing_names)} of its model's weights: {min(missing_names)}.")
    return processor, model.eval()


class CroppedPatchEmbeddings(nn.Module):
    """AST's input layer for a shorter input: the positional embeddings are cropped about their centre in time."""

    def __init__(self, embeddings: Any) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.row_count, self.column_count = embeddings.get_shape(embeddings.config)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map shape `(batch, time, n_mels)` to `(batch, 2 + rows * columns, width)`. Rows are frequencies."""
        embeddings = self.embeddings
        patches = embeddings.patch_embeddings(inputs).unflatten(1, (self.row_count, -1))
        token_positions, patch_positions = embeddings.position_embeddings.tensor_split([AST_SPECIAL_TOKEN_COUNT], 1)
        start = self.column_count // 2 - patches.shape[2] // 2
        patches = patches + patch_positions.unflatten(1, (self.row_count, -1)).narrow(2, start, patches.shape[2])
        tokens = torch.cat([embeddings.cls_token, embeddings.distillation_token], 1) + token_positions
        outputs: Tensor = embeddings.dropout(torch.cat([tokens.expand(len(inputs), -1, -1), patches.flatten(1, 2)], 1))
        return outputs


class Backbone(nn.Module):
    """Embeddings: the mean of the layer-normalised hidden states. The last layer alone is specialised to its task."""

    def __init__(self, encoder: str, revision: str | None, **model_options: object) -> None:
        """`encoder` and `revision` are those of a `Frontend`."""
        super().__init__()
        source = ENCODERS[encoder].source if encoder in ENCODERS else encoder
        self.processor, model = load_pretrained_model(
            source, revision, "AutoFeatureExtractor", "AutoModel", **model_options
        )
        self.model_type = model.config.model_type
        self.width: int = model.config.hidden_size
        # LayerDrop and the model's own masking draw random numbers on the host, which a checkpoint or graph would miss.
        if self.model_type == "whisper":
            model = model.encoder
            model.layerdrop = 0.0
            model.embed_positions.requires_grad_(False)
        elif self.model_type == AST_MODEL_TYPE:
            model.embeddings = CroppedPatchEmbeddings(model.embeddings)
        else:
            model.config.layerdrop = 0.0
            model.config.apply_spec_augment = False
            setattr(model, UNUSED_WEIGHT_NAME, None)
            # As in the wav2vec 2.0 and HuBERT papers, the convolutional feature encoder is not fine-tuned.
            model.feature_extractor._freeze_parameters()
        self.model = model

    def compute_hidden_states(self, inputs: Tensor) -> list[Tensor]:
        """Return the transformer's input and each layer's output, each of shape `(batch, time, width)`."""
        if self.model_type == "whisper":
            # Using only the first positional embeddings is much faster than padding to 30 s.
            position_count = inputs.shape[2] // 2
            self.model.config.max_source_positions = self.model.embed_positions.num_embeddings = position_count
            inputs = inputs[:, :, : 2 * position_count]
        outputs = self.model(inputs, output_hidden_states=True)
        if self.model_type == AST_MODEL_TYPE:
            return [*outputs.hidden_states[:-1], outputs.last_hidden_state]
        return list(outputs.hidden_states)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map a batch of `processor`'s outputs to embeddings, shape `(batch, time, width)`."""
        hidden_states = self.compute_hidden_states(inputs)
        embeddings = torch.stack([functional.layer_norm(state.float(), [self.width]) for state in hidden_states]).mean(
            0
        )
        if self.model_type == AST_MODEL_TYPE:
            patches = embeddings[:, AST_SPECIAL_TOKEN_COUNT:]
            return patches.reshape(len(inputs), self.model.embeddings.row_count, -1, self.width).mean(1)
        return embeddings
