# A pretrained encoder and a small head, trained together. It needs the `pretrained` extra.
based_on: pretrained
needs: {megabytes: 16000, minutes: 240, gpu_percent: 100}
settings:
  fine_tune: true
  encoder_learning_rate: 0.00005
  augmentation: null
  # A transformer's positional embeddings should see the same length in training and in scoring.
  crop_frames: null
  gradient_limit: 1
  threads: 8
  checkpoint_seconds: 300
