# The baseline for `coco`: its Skel-LSTM, on whole captions.
extends: coco
model.decoder: flat
decode.skeleton_words: 24
tune.skeleton_gamma: [-1, -0.5, 0.1, 0.5, 1.0, 1.5]
