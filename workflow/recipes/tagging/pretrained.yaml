# A small head on a frozen, pretrained encoder. It needs the `pretrained` extra.
based_on: quick
settings:
  encoder: whisper-tiny
  network: embedding_head
  augmentation: embedding_swap
  standardise: false
  steps: 500
