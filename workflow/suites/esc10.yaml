# The paper's three methods and FixMatch, on ESC-10 with 10% of the labels.
datasets: [esc10]
methods: [supervised, mean_teacher, deep_co_training, fixmatch]
labels: [10%]
recipe: quick
folds: all
seeds: [0]
