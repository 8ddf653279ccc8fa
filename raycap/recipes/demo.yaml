# A small model for `raycap scenes`: minutes on two cores.
encoder:
  name: timm/resnet18.a1_in1k
  size: 128
  stage: 3  # The last stage has forgotten much of the colour, and is only 4×4 at this size.
  grid: 8
model:
  projection: 128
  positions: true
  embedding: 96
  hidden: 192
  attention: 64
  attribute_hidden: 128
  dropout: 0.1
train:
  batch_size: 16
  phases:
    - learning_rate: 4.0e-3
      decay: 0.92
      epochs: 20
      patience: 5
tune:
  skeleton_beam: [1, 3]
  skeleton_gamma: [0.1, 0.5, 1.0]
  attribute_gamma: [0.0, 0.5, 0.9]
evaluate:
  java: false  # METEOR alone takes half a minute to start.
