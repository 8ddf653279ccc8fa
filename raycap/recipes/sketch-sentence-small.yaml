# `sketch-sentence` on a frozen ResNet-18: minutes on two cores.
extends: sketch-sentence
encoder:
  name: timm/resnet18.a1_in1k
  size: 224
  grid: 7
model:
  projection: 128
  positions: true
  embedding: 96
  hidden: 192
  attention: 64
  dropout: 0.3
  attribute_hidden: 128
train:
  batch_size: 16
  phases:
    - learning_rate: 3.0e-3
      decay: 0.92
      epochs: 20
      patience: 8
decode.skeleton_beam: 3
tune.skeleton_beam: [1, 3, 5]
