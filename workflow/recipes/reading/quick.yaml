# A recogniser that trains in under 15 minutes on two CPU cores.
protocol: 1
control: ctc
needs: {megabytes: 6000, minutes: 60, gpu_percent: 25}
settings:
  # Network
  gru_layers: 3
  width: 256
  direction_width: 144
  channels: 16
  dropout: 0.1
  augment: true
  teacher_encoder: null
  # Schedule
  batch_size: 12
  steps: 4000
  optimizer: adamw
  learning_rate: 0.002
  warm_up: 0.1
  weight_decay: 0.05
  gradient_limit: 2
  averaging: 0.995
  # Hardware
  device: auto
  threads: 2
  checkpoint_seconds: 60
methods:
  pretrained_teacher:
    teacher_encoder: wav2vec2-base-960h
