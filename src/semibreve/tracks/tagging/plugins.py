"""The plugins and the pretrained encoder that a recipe's settings name. Planning imports this module."""

from collections.abc import Collection

from semibreve.core.config import Settings, build_dataclass
from semibreve.core.errors import SemibreveError
from semibreve.features.encoders import get_encoder_revision, pin_encoder, read_encoder_spec
from semibreve.tracks.base import PluginKind
from semibreve.tracks.tagging.settings import NETWORKS, TaggingSettings

NETWORK_PLUGINS = PluginKind("network", "networks", "Encoder", built_in_names=NETWORKS)
AUGMENTATION_PLUGINS = PluginKind("augmentation", "augmentations", "augment", reserved_arguments=("strong",))
EMBEDDING_AUGMENTATION = "embedding_swap"


def check_plugins(settings: Settings, directories: Collection[str]) -> None:
    """Raise unless the selected plugins, of the kinds in `directories`, fit the features that `settings` give."""
    uses_built_in_network = "networks" not in directories
    uses_built_in_augmentation = settings["augment"] and "augmentations" not in directories
    if settings["fine_tune"]:
        if uses_built_in_network or settings["augmentation"] == EMBEDDING_AUGMENTATION:
            raise SemibreveError(
                "With fine_tune=true, `network` must name a plugin that takes embeddings, and views are of the "
                f"encoder's input, so `augmentation` cannot be {EMBEDDING_AUGMENTATION}. Use the fine_tuned recipe."
            )
    elif settings["encoder"] and (uses_built_in_network or uses_built_in_augmentation):
        raise SemibreveError(
            f"encoder={settings['encoder']} outputs embeddings and no spectrogram, so `network` and `augmentation` "
            "must name plugins. Use the pretrained recipe."
        )


def pin_settings(settings: Settings) -> Settings:
    """Return `settings` with `encoder` at one revision, after checking that it accepts their windows and views."""
    if settings["encoder"] is None:
        return settings
    pinned_name = pin_encoder(str(settings["encoder"]))
    pinned_settings = settings | {"encoder": pinned_name}
    spec = read_encoder_spec(pinned_name)
    values = build_dataclass(TaggingSettings, pinned_settings)
    if values.clip_seconds:
        values.resolve([], [])
    if values.fine_tune and values.crop_frames and values.crop_frames < spec.min_frames:
        raise SemibreveError(
            f"With encoder={settings['encoder']}, crop_frames must be at least {spec.min_frames}, "
            f"not {values.crop_frames}."
        )
    return pinned_settings


def get_revision(pinned_settings: Settings) -> str | None:
    return get_encoder_revision(str(pinned_settings["encoder"])) if pinned_settings["encoder"] else None
