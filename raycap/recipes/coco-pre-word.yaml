# The first row of the paper's Table 3: `coco` without Eq. 6.
extends: coco
train.phases.3.post_word: false
