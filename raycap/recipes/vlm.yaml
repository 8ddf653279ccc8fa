# LoRA on SmolVLM-256M, a pretrained captioner: for little data.
data:
  shard_size: 16  # An image costs seconds on a CPU, so small shards share the work better.
encoder:
  size: 512
model:
  family: vlm
train:
  batch_size: 4  # Small data gains from more steps, and each image needs its own memory.
  max_words: 512
  validation_images: 100
  phases:
    - name: lora
      learning_rate: 5.0e-4
      warmup: 0.05
      cosine: true
      epochs: 2
search:
  grace: 1
decode:
  skeleton_beam: 3
  skeleton_gamma: 0.0
  attribute_gamma: 0.0
  sentences: 50  # The model learns where its captions end.
tune:
  skeleton_beam: [3]
  skeleton_gamma: [0.0, 0.4, 0.8]
  attribute_gamma: [0.0, 0.5]
