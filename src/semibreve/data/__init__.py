"""From corpora and users' recordings to clips, labels and folds."""
