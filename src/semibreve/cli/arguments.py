"""Help texts that several commands share."""

DATASET_HELP = "a corpus name, a directory with one subdirectory per class, or a manifest"
SUITE_HELP = "a bundled suite's name, or a YAML file"
RUN_HELP = "a finished run's directory"
