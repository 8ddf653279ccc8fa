# The H-LSTM of Sketchy Scene Captioning, with the settings of its section 5.2. It needs a GPU.
extends: sketch-sentence
model.level: paragraph
