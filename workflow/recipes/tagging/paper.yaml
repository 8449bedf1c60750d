# L. Cances and T. Pellegrini, "Comparison of Deep Co-Training and Mean-Teacher approaches
# for semi-supervised audio tagging", ICASSP 2021.
protocol: 1
control: supervised
needs: {megabytes: 8000, minutes: 720, gpu_percent: 100}
settings:
  # Features
  sample_rate: null
  clip_seconds: null
  bands: 64
  fft: 2048
  hop: 512
  pooling: 1
  floor_db: -100
  peak_normalise: false
  encoder: null
  fine_tune: false
  channel: null
  # Splits
  validation: 0
  pool_skew: 1
  outside_classes: 0
  # Network and augmentation
  network: wide_resnet
  standardise: false
  augment: false
  crop_frames: 64
  crop_position: uniform
  mask_fill: dataset_mean
  weak_fraction: 0
  augmentation: null
  mixup: 0
  # Schedule. With a null unlabelled_ratio, a batch has the training set's proportion of labelled clips.
  batch_size: 64
  unlabelled_ratio: null
  epochs: 100
  optimizer: adamw
  learning_rate: 0.003
  encoder_learning_rate: null
  warm_up: 0
  weight_decay: 0
  gradient_limit: null
  label_smoothing: 0
  averaging: 0
  # Evaluation. The paper's best-epoch test accuracy is also recorded, but not ranked.
  best_epoch: true
  # Hardware
  precision: auto
  device: auto
  threads: 8
  checkpoint_seconds: 120
methods:
  mean_teacher:
    learning_rate: 0.001
    epochs: 200
    ramp: 0.25 # 50 epochs
    weight: 1
    decay: 0.999
    snr_db: 15
    labelled_consistency: false
    scored_network: student # The teacher's batch norm statistics are those of noisy inputs.
  deep_co_training:
    batch_size: 100
    learning_rate: 0.0005
    epochs: 300
    ramp: 0.533333 # 160 epochs
    agreement_weight: 1
    difference_weight: 0.5
    attack_db: 0.02
