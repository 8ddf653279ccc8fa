# A row is the one it comes `from`, with settings `set`, `phases` appended, or its final `decode`
# settings changed. Epochs are chosen by greedy search, which is cheap.
small:
  set:
    model: {projection: 256, embedding: 192, hidden: 256, attention: 96, attribute_hidden: 160, dropout: 0.3}
    train.phases: [{epochs: 5, patience: 5, learning_rate: 4.0e-3}]
    decode: {skeleton_beam: 1, attribute_beam: 1, skeleton_gamma: 0.1, attribute_gamma: 0.0}
    tune: {skeleton_gamma: [0.2, 0.6], attribute_gamma: [0.0, 0.5]}
  decode: &beam {skeleton_beam: 3}
cosine:
  from: small
  set: {train.phases.0.cosine: true, train.phases.0.warmup: 0.3}
  decode: *beam
deep output:
  from: cosine
  set: {model.deep_output: true}
  decode: *beam
