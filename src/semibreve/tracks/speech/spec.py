"""`TrackSpec` components shared by the speech tracks."""

from semibreve.core.lazy import LazyCallable
from semibreve.data.dataset import DatasetReader
from semibreve.tracks.base import CheckSpec, DataSpec

# Increment when the prepared samples change.
SPEECH_STORE_VERSION = 1

SPEECH_DATA = DataSpec(
    reader=DatasetReader(
        LazyCallable("semibreve.data.manifests.speech:read_speech_manifest"),
        LazyCallable("semibreve.data.manifests.speech:describe_speech_clips"),
    ),
    prepare_features=LazyCallable("semibreve.features.speech_extraction:prepare_speech"),
    get_feature_key=lambda _settings, _protocol: [SPEECH_STORE_VERSION],
    load_splitter=LazyCallable("semibreve.tracks.speech.splits:load_splitter"),
    print_report=LazyCallable("semibreve.tracks.speech.report:print_report"),
)
SPEECH_CHECK = CheckSpec(
    make_fixture=LazyCallable("semibreve.tracks.speech.fixture:SpeechFixture"),
    settings={"steps": 20, "batch_size": 2, "threads": 1},
)
#: The `dependency_defaults` of a track that depends on recognisers from the reading track.
RECOGNISER_DEFAULTS = {
    "dataset": "{recogniser_dataset}",
    "recipe": "{recogniser_recipe}",
    "steps": "{recogniser_steps}",
    "seed": 0,
}
