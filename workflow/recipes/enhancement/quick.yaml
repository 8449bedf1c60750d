# A small enhancer that trains in under ten minutes on two CPU cores.
protocol: 1
control: spectral
needs: {megabytes: 4000, minutes: 60, gpu_percent: 25}
settings:
  # Network and data
  network: small
  clip_seconds: 2.56
  spectrum: compressed
  augment: true
  # Recognisers
  recogniser_dataset: speechocean762
  recogniser_recipe: brief
  recogniser_steps: null
  word_recogniser: null
  # Schedule
  batch_size: 8
  steps: 2500
  optimizer: adamw
  learning_rate: 0.003
  warm_up: 0.05
  weight_decay: 0.01
  gradient_limit: 1
  averaging: 0.995
  # Hardware
  device: auto
  threads: 2
  checkpoint_seconds: 60
