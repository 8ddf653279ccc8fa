# Rows as in ingredients.yaml, for a run that was prepared with `best`'s encoder and no other setting.
# `flat` is widened to the size of `skeleton`, and tries as many values of γ.
skeleton:
  set:
    model: {projection: 256, embedding: 192, hidden: 256, attention: 96, attribute_hidden: 160, dropout: 0.3, deep_output: true}
    train.phases: [{epochs: 3, patience: 3, learning_rate: 4.0e-3, average: 1}]
    decode: {skeleton_beam: 1, attribute_beam: 1, skeleton_gamma: 0.1, attribute_gamma: 0.0}
    tune: {skeleton_gamma: [0.3, 0.8], attribute_gamma: [0.0, 0.5, 1.0]}
  decode: &beam {skeleton_beam: 3}
flat:
  from: skeleton
  set:
    model: {decoder: flat, hidden: 376}
    decode.skeleton_words: 24
    tune.skeleton_gamma: [0.0, 0.25, 0.5, 0.75, 1.0, 1.25]
  decode: *beam
