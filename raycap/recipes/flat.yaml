# The paper's baseline: the Skel-LSTM's architecture, trained on whole captions.
model:
  decoder: flat
decode:
  skeleton_words: 24
