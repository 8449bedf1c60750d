"""The pretrained encoders that the `encoder` setting can name, and their shapes. Planning imports this module."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError, error_context, find_similar_names
from semibreve.features.hub import is_directory_revision, pin_reference, read_json_file, split_reference

ENCODER_RATE = 16_000
# An embedding covers 25 ms every 20 ms. A filter bank's frames are 10 ms apart.
ENCODER_WINDOW = 400
ENCODER_HOP = 320
FILTER_BANK_HOP = 160
MAX_ENCODER_SECONDS = 30
AST_MODEL_TYPE = "audio-spectrogram-transformer"
MODEL_TYPES = (AST_MODEL_TYPE, "hubert", "wav2vec2", "whisper")

type InputKind = Literal["whisper_log_mel", "kaldi_filter_bank", "waveform", "normalised_waveform"]
WAVEFORM_KINDS = ("waveform", "normalised_waveform")
INPUT_KINDS = ("whisper_log_mel", "kaldi_filter_bank", *WAVEFORM_KINDS)


@dataclass(frozen=True)
class EncoderSpec:
    #: A Hugging Face repository and its commit, or an absolute directory and the hash of its content.
    source: str
    revision: str
    #: The hidden size.
    width: int
    input_kind: InputKind
    #: The number of mel bands of its input, or 1 for a waveform.
    input_bands: int = 1
    #: The shortest input that it accepts, in filter bank frames, and the longest, in seconds.
    min_frames: int = 1
    max_seconds: float = MAX_ENCODER_SECONDS
    #: Its pretraining data, if known.
    data: str = ""


#: Short names, each of one revision.
ENCODERS = {
    "whisper-tiny": EncoderSpec(
        "openai/whisper-tiny",
        "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
        width=384,
        input_kind="whisper_log_mel",
        input_bands=80,
        data="680,000 hours of transcribed speech from the web, which has not been published",
    ),
    "wav2vec2-base-960h": EncoderSpec(
        "facebook/wav2vec2-base-960h",
        "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
        width=768,
        input_kind="normalised_waveform",
        data="960 hours of read English with transcripts (LibriSpeech)",
    ),
}


def pin_encoder(name: str) -> str:
    """Return the `encoder` setting `name` as one of `ENCODERS`, or as `SOURCE@HASH`."""
    if name.lower() in ENCODERS:
        return name.lower()
    if reference := pin_reference(name):
        return reference
    hint = "".join(f" Did you mean {similar_name!r}?" for similar_name in find_similar_names(name, ENCODERS))
    raise SemibreveError(
        f"Unknown encoder {name!r}.{hint} It must be one of {', '.join(ENCODERS)}, a Hugging Face name such as "
        "openai/whisper-base, or an existing directory."
    )


def get_encoder_revision(pinned_name: str) -> str:
    return ENCODERS[pinned_name].revision if pinned_name in ENCODERS else split_reference(pinned_name)[1]


def _read_processor_config(source: str, revision: str) -> dict[str, Any]:
    """A feature extractor is saved in a file of its own, or nested in a processor's."""
    if config := read_json_file(source, revision, "preprocessor_config.json"):
        return config
    if isinstance(nested := read_json_file(source, revision, "processor_config.json").get("feature_extractor"), dict):
        return nested
    raise SemibreveError("It has no preprocessor_config.json. Save its feature extractor with the model.")


def _read_spec(source: str, revision: str) -> EncoderSpec:
    config = read_json_file(source, revision, "config.json")
    if (model_type := config.get("model_type")) not in MODEL_TYPES:
        raise SemibreveError(f"model_type must be one of {', '.join(MODEL_TYPES)}, not {model_type!r}.")
    processor_config = _read_processor_config(source, revision)
    if (rate := processor_config.get("sampling_rate", ENCODER_RATE)) != ENCODER_RATE:
        raise SemibreveError(f"sampling_rate must be {ENCODER_RATE}, not {rate!r}.")

    def get_size(name: str) -> int:
        if not isinstance(size := config.get(name), int) or size < 1:
            raise SemibreveError(f"{name} in config.json must be a positive integer, not {size!r}.")
        return size

    if model_type == "whisper":
        max_seconds = get_size("max_source_positions") * ENCODER_HOP / ENCODER_RATE
        bands = get_size("num_mel_bins")
        return EncoderSpec(source, revision, get_size("d_model"), "whisper_log_mel", bands, max_seconds=max_seconds)
    width = get_size("hidden_size")
    if model_type == AST_MODEL_TYPE:
        max_seconds = get_size("max_length") * FILTER_BANK_HOP / ENCODER_RATE
        bands = get_size("num_mel_bins")
        return EncoderSpec(source, revision, width, "kaldi_filter_bank", bands, get_size("patch_size"), max_seconds)
    is_normalised = processor_config.get("do_normalize", True)
    return EncoderSpec(source, revision, width, "normalised_waveform" if is_normalised else "waveform")


def read_encoder_spec(pinned_name: str) -> EncoderSpec:
    """Return the spec of a result of `pin_encoder`. A short name needs neither a library nor the network."""
    if pinned_name in ENCODERS:
        return ENCODERS[pinned_name]
    source, revision = split_reference(pinned_name)
    with error_context(f"encoder={source}"):
        return _read_spec(os.path.abspath(source) if is_directory_revision(revision) else source, revision)


def describe_encoder(settings: Settings) -> str | None:
    """Return a sentence or two on the encoder that a record's `settings` name, or None if they name none."""
    if not (name := str(settings.get("encoder") or "")):
        return None
    source, revision = split_reference(name)
    mode = "fine-tuned" if settings.get("fine_tune") else "frozen"
    for short_name, spec in ENCODERS.items():
        if name == short_name or source == spec.source:
            return f"The features come from {spec.source}, {mode}, which was trained on {spec.data}."
    version = f" at revision {revision[:8]}" if revision else ""
    return f"The features come from {source}{version}, {mode}. Its pretraining data may include the test clips."
