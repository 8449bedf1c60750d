# The leaderboard's main grid: every tagging method, on three development corpora and two evaluation corpora.
datasets:
  - {dataset: esc10, labels: [10%]}
  - {dataset: fsdd, labels: [4/class]}
  - {dataset: clo43sd, labels: [10%]}
  - {dataset: esc50, labels: [5/class]}
  - {dataset: speech_commands_v1, labels: [10/class], seeds: [0, 1, 2]}
methods:
  [
    supervised, adamatch, balanced_match, comatch, dash, deep_co_training, defixmatch, fixmatch, flexmatch, freematch,
    label_propagation, mean_teacher, mixmatch, noisy_student, pi_model, pseudo_label, refixmatch, regmixmatch,
    remixmatch, simclr_finetune, simmatch, simpro, softmatch, uda, vat,
  ]
