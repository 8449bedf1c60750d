# The ESC-10 part of the paper's grid.
datasets: [esc10]
methods: [supervised, mean_teacher, deep_co_training]
labels: [10%, 25%, 50%]
recipe: paper
