# `vlm` on three billion weights, for a GPU with 24 GB. Never run.
extends: vlm
data:
  shard_size: null
encoder:
  size: 448  # Up to 256 tokens an image.
model:
  name: Qwen/Qwen2.5-VL-3B-Instruct
  dtype: bfloat16
  gradient_checkpointing: true
train:
  batch_size: 16
  validation_images: 500
  phases:
    - name: lora
      learning_rate: 2.0e-4
      warmup: 0.05
      cosine: true
      epochs: 2
resources:
  gpu: true
