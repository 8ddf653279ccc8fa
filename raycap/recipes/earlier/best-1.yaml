# `best` with the first defaults, for the runs that began with it.
model:
  deep_output: true
  hidden: 320
  attention: 128
  attribute_hidden: 224
  dropout: 0.45
train:
  phases:
    - name: joint
      learning_rate: 3.0e-3
      decay: 0.87
      average: 1
      epochs: 11
      patience: 4
    - name: reward
      objective: self_critical
      learning_rate: 5.0e-4
      decay: 0.95
      average: 1
      epochs: 8
      patience: 4
decode:
  skeleton_beam: 3
  skeleton_gamma: 0.4
  attribute_beam: 1
  attribute_gamma: 0.5
