# The gain from unlabelled clips with a frozen, pretrained encoder. It needs the `pretrained` extra.
datasets:
  - {dataset: esc10, labels: [10%]}
  - {dataset: fsdd, labels: [4/class]}
methods: [supervised, mean_teacher, deep_co_training, fixmatch, balanced_match]
recipe: pretrained
seeds: [0, 1, 2]
