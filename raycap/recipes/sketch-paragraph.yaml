# Sketchy Scene Captioning's H-LSTM, as in its section 5.2. Needs a GPU.
extends: sketch-sentence
model.level: paragraph
