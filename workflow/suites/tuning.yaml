# Equal tuning: three candidates of each tagging method's main setting, on one run of each development corpus.
# `semibreve candidates tuning` compares them by pool accuracy. No other suite uses this seed.
datasets:
  - {dataset: esc10, labels: [10%], folds: [1]}
  - {dataset: fsdd, labels: [4/class], folds: [2]}
  - {dataset: clo43sd, labels: [10%], folds: [3]}
seeds: [10]
methods:
  - {method: supervised, learning_rate: [0.002, 0.004, 0.008]}
  - {method: adamatch, threshold: [0.7, 0.8, 0.9]}
  - {method: balanced_match, contrast: [0.25, 0.5, 1]}
  - {method: comatch, threshold: [0.5, 0.7, 0.9]}
  - {method: dash, min_loss: [0.105, 0.357, 0.693]}
  - {method: deep_co_training, agreement_weight: [1, 3, 10]}
  - {method: defixmatch, threshold: [0.5, 0.7, 0.9]}
  - {method: fixmatch, threshold: [0.5, 0.7, 0.9]}
  - {method: flexmatch, threshold: [0.7, 0.8, 0.95]}
  - {method: freematch, weight: [0.3, 1, 3]}
  - {method: label_propagation, neighbours: [5, 10, 50]}
  - {method: mean_teacher, weight: [1, 3, 10]}
  - {method: mixmatch, weight: [3, 10, 30]}
  - {method: noisy_student, threshold: [0.1, 0.3, 0.6]}
  - {method: pi_model, weight: [1, 3, 10]}
  - {method: pseudo_label, threshold: [0.5, 0.7, 0.9]}
  - {method: refixmatch, threshold: [0.5, 0.7, 0.9]}
  - {method: regmixmatch, weight: [0.3, 1, 3]}
  - {method: remixmatch, weight: [0.5, 1.5, 4.5]}
  - {method: simclr_finetune, encoder_rate: [0.1, 0.3, 1]}
  - {method: simmatch, threshold: [0.5, 0.7, 0.9]}
  - {method: simpro, threshold: [0.5, 0.7, 0.9]}
  - {method: softmatch, weight: [0.3, 1, 3]}
  - {method: uda, threshold: [0.5, 0.7, 0.9]}
  - {method: vat, radius_db: [0.3, 1, 3]}
