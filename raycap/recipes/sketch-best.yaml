# The best model found for line drawings.
# It invented the fewest objects on composed Quick, Draw! scenes.
encoder:
  name: google/siglip2-base-patch16-224
  pooled: true
  bf16: true
  keep_lines: true
model:
  deep_output: true
  projection: 128
  positions: true
  embedding: 96
  hidden: 192
  attention: 64
  attribute_hidden: 128
  dropout: 0.3
train:
  batch_size: 16
  phases:
    - learning_rate: 3.0e-3
      decay: 0.92
      average: 1
      epochs: 20
      patience: 8
decode:
  skeleton_beam: 3
  attribute_beam: 1
