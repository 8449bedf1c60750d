# Harder unlabelled pools: one with class imbalance, and one with out-of-distribution classes.
datasets:
  - {dataset: esc10, labels: [10%]}
  - {dataset: fsdd, labels: [4/class]}
methods:
  - {method: mean_teacher, pool_skew: 10}
  - {method: deep_co_training, pool_skew: 10}
  - {method: fixmatch, pool_skew: 10}
  - {method: balanced_match, pool_skew: 10}
  - {method: mean_teacher, outside_classes: 0.3}
  - {method: deep_co_training, outside_classes: 0.3}
  - {method: fixmatch, outside_classes: 0.3}
  - {method: balanced_match, outside_classes: 0.3}
seeds: [0, 1, 2]
