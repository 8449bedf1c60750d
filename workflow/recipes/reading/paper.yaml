# The full-size recognisers of P. Plantinga's work on reading verification. The training schedule is Semibreve's.
protocol: 1
control: ctc
needs: {megabytes: 8000, minutes: 720, gpu_percent: 50}
settings:
  # Network
  gru_layers: 4
  width: 256
  direction_width: 256
  channels: 100
  dropout: 0.2
  augment: true
  teacher_encoder: null
  # Schedule
  batch_size: 16
  epochs: 100
  optimizer: adamw
  learning_rate: 0.002
  warm_up: 0.05
  weight_decay: 0.05
  gradient_limit: 2
  averaging: 0.999
  # Hardware
  device: auto
  threads: 8
  checkpoint_seconds: 120
methods:
  pretrained_teacher:
    teacher_encoder: wav2vec2-base-960h
