format_version: 1
seed: 0
data:
  images: null
  val: null
  test: null
  group: null
  shard_size: null
  format: null
  encoding: null
  image_column: null
  caption_column: null
  split_column: null
  prefix_keys: null
  follow_links: false
  max_rejected: null
  skip_damaged: false
text:
  parser: chunker
  parser_model: null
  distill: null
  skeleton_threshold: 5
  attribute_threshold: 5
encoder:
  name: tiny-dinov2
  pretrained: true
  size: 16
  resize: null
  grid: 2
  stage: null
  output: grid
  keep_lines: false
model:
  decoder: skeleton
  level: sentence
  sequence: lstm
  layers: 2
  heads: 4
  projection: 4
  positions: false
  embedding: 4
  tie_embeddings: false
  hidden: 6
  attention: 4
  image_input: word
  deep_output: false
  attribute_hidden: 4
  attribute_state: current
  dropout: 0.0
train:
  batch_size: 3
  max_words: 30
  validation_images: 5000
  select_by: CIDEr
  start_from: null
  phases:
  - name: joint
    trains:
    - skeleton
    - attributes
    objective: cross_entropy
    samples: 5
    temperature: 0.6
    reference_weight: 0.05
    label_smoothing: 0.0
    scheduled_sampling: 0.0
    features: cached
    post_word: false
    topic_weight: 1.0
    word_weight: 1.0
    optimizer: adam
    learning_rate: 0.08
    encoder_learning_rate: 1.0e-05
    warmup: 0.0
    cosine: false
    decay: 0.8
    decay_patience: null
    halve_on_plateau: false
    average: 0.25
    clip: 1.0
    epochs: 3
    patience: 3
  - name: attributes
    trains:
    - attributes
    objective: cross_entropy
    samples: 5
    temperature: 0.6
    reference_weight: 0.05
    label_smoothing: 0.0
    scheduled_sampling: 0.0
    features: cached
    post_word: true
    topic_weight: 1.0
    word_weight: 1.0
    optimizer: adam
    learning_rate: 0.03
    encoder_learning_rate: 1.0e-05
    warmup: 0.0
    cosine: false
    decay: 0.8
    decay_patience: null
    halve_on_plateau: false
    average: 0.0
    clip: 1.0
    epochs: 2
    patience: 3
search:
  space: {}
  trials: 8
  grace: 2
  reduction: 3
decode:
  skeleton_beam: 3
  skeleton_gamma: 2.0
  skeleton_words: 8
  attribute_beam: 2
  attribute_gamma: 0.9
  attribute_words: 3
  stop_threshold: 0.5
  sentences: 6
  candidates: 1
  no_repeat: 0
  top_p: 0.0
  temperature: 1.0
tune:
  skeleton_beam:
  - 3
  skeleton_gamma:
  - 1.0
  - 2.0
  attribute_beam:
  - 2
  attribute_gamma:
  - 0.9
  stop_threshold:
  - 0.3
  - 0.5
  - 0.7
  words: null
  words_within: 0.5
evaluate:
  java: false
  time_limit: null
resources:
  workers: 1
  min_workers: 1
  restarts: 10
  wait_seconds: 1800.0
  parsers: 1
  encoders: 1
  gpu: false
  checkpoint_seconds: 0.0
tracking:
  mlflow: null
  wandb: null
