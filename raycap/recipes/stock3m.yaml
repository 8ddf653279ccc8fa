# Skeleton Key on Stock3M, as in the paper's section 4.2. Needs a GPU.
# Where the paper states nothing for Stock3M, the settings are those of COCO.
extends: coco
data:
  val: 2000
  test: 8000
text:
  skeleton_threshold: 30
  attribute_threshold: 5
  distill: 200000  # stanza alone would take days for three million captions.
encoder:
  name: torchvision/googlenet
  grid: 1  # pool5: 1,024 numbers an image.
model:
  attention: null
train.phases.3.post_word: false
