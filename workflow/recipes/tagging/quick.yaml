# A small network with strong augmentation: up to about six minutes per run on one CPU core.
protocol: 3
control: supervised
needs: {megabytes: 2000, minutes: 30, gpu_percent: 25}
settings:
  # Features. Null values are inferred from the dataset.
  sample_rate: null
  clip_seconds: null
  bands: 64
  fft: null
  hop: null
  pooling: null
  floor_db: -60
  peak_normalise: true
  encoder: null
  fine_tune: false
  channel: null
  # Splits
  validation: 0
  pool_skew: 1
  outside_classes: 0
  # Network and augmentation
  network: band_cnn
  standardise: true
  augment: true
  crop_frames: 64
  crop_position: loud
  mask_fill: view_mean
  weak_fraction: 0.5
  augmentation: null
  mixup: 0
  # Schedule
  batch_size: 16
  unlabelled_ratio: 2
  max_steps: 4000
  optimizer: adamw
  learning_rate: 0.004
  encoder_learning_rate: null
  warm_up: 0.3
  weight_decay: 0.05
  gradient_limit: null
  label_smoothing: 0.1
  averaging: 0.99
  # Evaluation
  best_epoch: null
  # Hardware. A network this small gains more from parallel runs than from threads.
  precision: auto
  device: auto
  threads: 1
  checkpoint_seconds: 60
