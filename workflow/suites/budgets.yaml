# The gain over the supervised baseline as a function of the label budget.
datasets: [esc10, fsdd]
methods: [supervised, mean_teacher, deep_co_training, fixmatch, balanced_match]
labels: [1/class, 25%, 50%]
seeds: [0, 1, 2]
