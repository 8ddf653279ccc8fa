# Skeleton Key on MS-COCO, as in the paper's section 4.2. Needs a GPU.
# The paper gives no epochs, batch size, attention size or dropout: those are ours.
extends: paper
data:
  val: 5000
  test: 5000
text:
  parser: stanza
  skeleton_threshold: 5
  attribute_threshold: 3
encoder:
  # The nearest published weights to the paper's ResNet-200: a deeper stem, and pooled shortcuts.
  name: timm/resnet200d.ra2_in1k
  resize: 256
  size: 224
  grid: 7
model:
  projection: null
  embedding: 512
  hidden: 1800
  attention: 512
  attribute_hidden: 1024
train:
  phases:
    - &paper
      name: fixed-cnn
      trains: [scaffold]
      optimizer: adagrad
      learning_rate: 1.0e-4
      decay: 1.0
      halve_on_plateau: true
      epochs: 30
      patience: 5
    - <<: *paper
      name: fine-tune
      trains: [scaffold, encoder]
      features: live
      encoder_learning_rate: 1.0e-5
    - <<: *paper
      name: skeleton
      trains: [skeleton]
    - <<: *paper
      name: attributes
      trains: [attributes]
      post_word: true
      learning_rate: 4.0e-4
