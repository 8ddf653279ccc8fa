# `sketch-paragraph` on a frozen ResNet-18: minutes on two cores.
extends: sketch-sentence-small
model.level: paragraph
