# A word detector on the full-size recognisers. The training schedule is Semibreve's.
based_on: quick
settings:
  width: 128
  recogniser_recipe: paper
  batch_size: 32
  epochs: 100
  learning_rate: 0.001
  threads: 8
