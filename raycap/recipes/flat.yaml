# `basic` with one LSTM for whole captions. It needs no parser.
model:
  decoder: flat
decode:
  skeleton_words: 24
tune:
  skeleton_gamma: [-0.5, 0.1, 0.4, 0.7, 1.0]
