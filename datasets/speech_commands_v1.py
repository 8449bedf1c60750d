"""Speech Commands v0.01: 64,721 utterances of 30 words. Its scores are not comparable with those on v0.02."""

from semibreve import Archive

from .speech_commands import SpeechCommands


class SpeechCommandsV1(SpeechCommands):
    """The layout is that of v0.02, whose five additional words have no directory here."""

    title = "Speech Commands v0.01"
    is_public = True
    citation = 'P. Warden, "Speech Commands: A public dataset for single-word speech recognition", 2017.'
    folders = ["speech_commands_v0.01", "SpeechCommands/speech_commands_v0.01"]
    archive = Archive(
        "https://storage.googleapis.com/download.tensorflow.org/data/speech_commands_v0.01.tar.gz",
        "sha256:743935421bb51cccdb6bdd152e04c5c70274e935c82119ad7faeec31780d811d",
    )
    sizes = {"train": 51_088, "validation": 6_798, "test": 6_835}
