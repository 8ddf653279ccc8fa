# The highest validation scores found on Flickr8k, training from scratch.
# docs/training.md explains each ingredient.
encoder:
  name: google/siglip2-base-patch16-224
  pooled: true
  bf16: true
model:
  word_cosines: true
  deep_output: true
  projection: 256
  hidden: 320
  attention: 96
  attribute_hidden: 192
  dropout: 0.4
train:
  phases:
    - name: joint
      learning_rate: 3.5e-3
      decay: 0.85
      average: 1
      epochs: 9
      patience: 4
    - name: reward
      objective: self_critical
      pairs_weight: 1
      learning_rate: 5.0e-4
      decay: 0.95
      average: 1
      epochs: 4
      patience: 4
decode:
  skeleton_beam: 3
  skeleton_gamma: 0.4
  attribute_beam: 1
  attribute_gamma: 0.5
