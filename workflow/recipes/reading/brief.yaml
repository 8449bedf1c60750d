# A smaller recogniser that trains in a few minutes: the teacher and evaluation model of quick enhancement and detection.
based_on: quick
settings:
  gru_layers: 2
  direction_width: 96
  dropout: 0
  batch_size: 8
  steps: 1500
  averaging: 0.99
