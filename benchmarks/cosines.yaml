# For a run of `best`. The format is that of ingredients.yaml.
without cosines:
  shards: 3
  set:
    model.word_cosines: false
    train.validation_images: 100
    train.phases: [{name: joint, epochs: 9, patience: 9, learning_rate: 3.5e-3, decay: 0.85, average: 1}]
    decode.skeleton_beam: 1
    tune: {skeleton_gamma: [0.4, 0.9], attribute_gamma: [0.5]}
  decode: &beam {skeleton_beam: 3}
word cosines:
  from: without cosines
  # A run on so few photos lowers its thresholds itself.
  set: {model.word_cosines: true, text.skeleton_threshold: 1, text.attribute_threshold: 1}
  decode: *beam
