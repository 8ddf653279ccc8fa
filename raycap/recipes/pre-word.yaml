# The control for `post-word`: the same further training, without Eq. 6.
extends: post-word
train.phases.1.name: pre-word
train.phases.1.post_word: false
