# The baseline for `default`: the Skel-LSTM's architecture and settings, on whole captions.
model:
  decoder: flat
decode:
  skeleton_words: 24
tune:
  skeleton_gamma: [-0.5, 0.1, 0.4, 0.7, 1.0]
