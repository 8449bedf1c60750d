# The methods that declare `multi_label`, on the first fold with one seed. On soundscapes, 20% is a dozen recordings.
datasets:
  - {dataset: soundscapes, labels: [20%]}
  - {dataset: sprsound, labels: [10%]}
methods: [supervised, mean_teacher, deep_co_training, fixmatch, pi_model, noisy_student]
folds: [1]
