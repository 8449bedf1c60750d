# Every tagging method, on environmental sounds and on spoken digits.
datasets:
  - {dataset: esc10, labels: [10%]}
  - {dataset: fsdd, labels: [4/class]}
methods:
  [
    supervised, adamatch, balanced_match, comatch, dash, deep_co_training, defixmatch, fixmatch, flexmatch, freematch,
    label_propagation, mean_teacher, mixmatch, noisy_student, pi_model, pseudo_label, refixmatch, regmixmatch,
    remixmatch, simclr_finetune, simmatch, simpro, softmatch, uda, vat,
  ]
seeds: [0, 1, 2]
