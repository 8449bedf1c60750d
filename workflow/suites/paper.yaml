# The full grid of Cances and Pellegrini (ICASSP 2021). It needs GPUs.
datasets:
  - esc10
  - urbansound8k
  - {dataset: speech_commands, seeds: [0, 1, 2, 3, 4]}
methods: [supervised, mean_teacher, deep_co_training]
labels: [10%, 25%, 50%]
recipe: paper
folds: all
seeds: [0]
