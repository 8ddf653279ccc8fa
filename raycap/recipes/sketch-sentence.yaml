# Sketchy Scene Captioning's CV_ATT, as in its section 5.2. Needs a GPU.
# The paper gives no epochs, attention size, dropout rate, time to decay or rate for the CNN.
# Its split of 8:1:1 is raycap's default.
extends: paper
text:
  skeleton_threshold: 5
encoder:
  name: timm/resnet101.tv_in1k
  size: 448
  grid: 14
  keep_lines: true
model:
  decoder: flat
  projection: null
  embedding: 512
  hidden: 512
  attention: 512
  image_input: state
  deep_output: true
  dropout: 0.5
train:
  batch_size: 40
  select_by: Bleu_4
  phases:
    - name: fine-tune
      trains: [skeleton, attributes, encoder]
      features: live
      learning_rate: 4.0e-4
      encoder_learning_rate: 1.0e-4
      decay: 0.5
      decay_patience: 5
      epochs: 100
      patience: 15
decode:
  skeleton_beam: 5
  skeleton_gamma: 0.0
  skeleton_words: 24
tune:
  skeleton_beam: [5]
  skeleton_gamma: [0.0, 0.5, 1.0]
