# A tiny real CNN and a narrow model, so that the data path is what the scale benchmark measures.
extends: paper
data: {val: 2000, test: 8000}
encoder: {name: timm/test_resnet, pretrained: false, size: 32, stage: 2, grid: 2}
model: {projection: 16, embedding: 16, hidden: 16, attention: 8, attribute_hidden: 16, dropout: 0}
train:
  batch_size: 512
  phases: [{epochs: 1, learning_rate: 0.01}]
