# A tiny real CNN and a narrow model, so that the data path is what the scale benchmark measures.
data: {val: 2000, test: 8000}
encoder: {name: timm/test_resnet, pretrained: false, size: 32, stage: 2, grid: 2}
model: {projection: 32, embedding: 32, hidden: 32, attention: 16, attribute_hidden: 32, dropout: 0}
train:
  batch_size: 256
  phases: [{epochs: 1, learning_rate: 0.01}]
