# A word detector that trains in a few minutes on one CPU core, excluding the training of its recognisers.
protocol: 1
control: word_detection
needs: {megabytes: 4000, minutes: 60, gpu_percent: 25}
settings:
  width: 64
  # Recognisers
  recogniser_dataset: null
  recogniser_recipe: brief
  recogniser_steps: null
  # Schedule
  batch_size: 12
  steps: 1200
  optimizer: adamw
  learning_rate: 0.002
  warm_up: 0.1
  weight_decay: 0.05
  gradient_limit: 2
  averaging: 0.99
  # Hardware
  device: auto
  threads: 1
  checkpoint_seconds: 60
