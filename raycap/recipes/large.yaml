# Skeleton Key for millions of photos, with a small cache.
# An image is its SigLIP 2 embedding, of 1.5 kB. As in the
# paper's Stock3M model there is no attention, so each LSTM is one call on a GPU.
encoder:
  name: google/siglip2-base-patch16-224
  output: embedding
  bf16: true
model:
  word_cosines: true
  attention: null
  grows_with_data: true
  dropout: 0.3
train:
  phases:
    - name: joint
      learning_rate: 2.0e-3
      cosine: true
      average: 0.5
      epochs: 10
      patience: 10  # The rate falls until the end, and so the last epochs are the best.
    - name: reward  # A run shortens it as the data grows, and skips it on millions of images.
      objective: self_critical
      pairs_weight: 1
      learning_rate: 4.0e-4
      decay: 0.95
      average: 1
      epochs: 4
      patience: 4
decode:
  skeleton_beam: 3
  attribute_beam: 1
tune:
  skeleton_beam: [1, 3]
  skeleton_gamma: [0.0, 0.4, 0.8]
  attribute_beam: [1]
  attribute_gamma: [0.0, 0.5]
