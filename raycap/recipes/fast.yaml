# A smaller `basic`, which trains in about a third of the time.
encoder:
  pooled: true
model:
  deep_output: true
  projection: 192
  embedding: 128
  hidden: 256
  attention: 64
  attribute_hidden: 128
  dropout: 0.25
train:
  validation_images: 500
  phases:
    - learning_rate: 5.0e-3
      decay: 0.8
      average: 0.7
      epochs: 5
tune:
  skeleton_beam: [3]
  skeleton_gamma: [0.1, 0.4, 0.7]
  attribute_beam: [1]
  attribute_gamma: [0.0, 0.5]
