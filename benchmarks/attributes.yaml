# Rows as in ingredients.yaml, for a run prepared with `--recipe best`. Each adds to the one before.
as in the paper:
  set:
    model: {projection: 256, embedding: 192, hidden: 256, attention: 96, attribute_hidden: 160, dropout: 0.3, deep_output: true}
    model.attribute_context: false
    model.trailing_attributes: false
    train.matmul_precision: medium
    train.phases: [{epochs: 5, patience: 5, learning_rate: 4.0e-3, average: 1}]
    decode: {skeleton_beam: 1, attribute_beam: 1, skeleton_gamma: 0.1, attribute_gamma: 0.0}
