# The full-size networks and schedule of P. Plantinga's work on the mimic loss. It needs a GPU.
protocol: 1
control: spectral
needs: {megabytes: 16000, minutes: 720, gpu_percent: 100}
settings:
  # Network and data
  network: wide_resnet
  clip_seconds: 3.072
  spectrum: log
  augment: false
  # Recognisers
  recogniser_dataset: null
  recogniser_recipe: paper
  recogniser_steps: null
  word_recogniser: null
  # Schedule
  batch_size: 8
  epochs: 50
  optimizer: adamw
  learning_rate: 0.0001
  warm_up: 0
  weight_decay: 0
  gradient_limit: 5
  averaging: 0
  # Hardware
  device: auto
  threads: 8
  checkpoint_seconds: 120
methods:
  spectral: {spectral_distance: l1}
  mimic: {spectral_distance: l1}
  joint: {spectral_distance: l1}
