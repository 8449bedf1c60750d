# Recogniser-based losses, by layer, against the spectral loss alone. It takes hours on two CPU cores.
datasets: [noisy_speech]
methods:
  - noisy
  - spectral
  - {method: mimic, layers: [1, 2, 4]}
  - joint
  - {method: unpaired, joint: [false, true]}
recipe: quick
