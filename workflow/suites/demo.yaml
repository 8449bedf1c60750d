# Synthetic audio and a short schedule: it demonstrates the workflow, and its results do not transfer to real audio.
datasets: [synthetic]
methods: [supervised, mean_teacher, deep_co_training, fixmatch]
labels: [4/class]
set: {steps: 120, batch_size: 8, unlabelled_ratio: 1, bands: 32, crop_frames: 32}
