# `paper`, then the Attr-LSTM again on attention refined by Eq. 6.
extends: paper
train:
  phases:
    - name: joint
    - name: post-word
      trains: [attributes]
      post_word: true
      learning_rate: 5.0e-4
      epochs: 3
