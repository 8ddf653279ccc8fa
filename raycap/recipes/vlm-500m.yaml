# `vlm` on SmolVLM-500M: better captions, for more time and memory.
extends: vlm
model:
  name: HuggingFaceTB/SmolVLM-500M-Instruct
tune:
  skeleton_gamma: [0.0, 0.4]  # Each value searches the whole validation set twice more.
