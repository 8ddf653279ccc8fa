# Rows as in ingredients.yaml, for a run that was prepared with `best`'s encoder and no other setting.
# `tune_by` changes only the metric that chooses γ, so it needs no new training.
paper:
  set:
    model: {projection: 256, embedding: 192, hidden: 256, attention: 96, attribute_hidden: 160, dropout: 0.3, deep_output: true}
    model.attribute_context: false
    model.trailing_attributes: false
    train.phases: [{epochs: 3, patience: 3, learning_rate: 4.0e-3, average: 1}]
    decode: {skeleton_beam: 1, attribute_beam: 1, skeleton_gamma: 0.1, attribute_gamma: 0.0}
    tune: {skeleton_gamma: [0.6, 1.0], attribute_gamma: [0.0, 0.5, 1.0, 1.4]}
  tune_by: CIDEr
  decode: &paper {skeleton_beam: 3, no_repeat: 0, repeat_penalty: 0.0}
pairs:
  from: paper
  decode: *paper
no repeats:
  from: pairs
  decode: &beam {skeleton_beam: 3}
context:
  from: no repeats
  set: {model.attribute_context: true}
  decode: *beam
skeleton:
  from: context
  set: {model.trailing_attributes: true}
  decode: *beam
# Widened to the size of `skeleton`, with as many values of γ.
flat:
  from: skeleton
  set:
    model: {decoder: flat, hidden: 376}
    decode.skeleton_words: 24
    tune.skeleton_gamma: [0.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4]
  decode: *beam
pre-word:
  from: pairs
  set: &one_skeleton {tune.skeleton_gamma: [0.6]}
  phases: [{name: again, trains: [attributes], learning_rate: 1.0e-3, epochs: 2, average: 1}]
  decode: *paper
post-word:
  from: pairs
  set: *one_skeleton
  phases: [{name: again, trains: [attributes], learning_rate: 1.0e-3, epochs: 2, average: 1, post_word: true}]
  decode: *paper
