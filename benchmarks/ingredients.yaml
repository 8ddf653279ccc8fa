# A row is the one it comes `from`, with settings `set`, `phases` appended, or its final `decode`
# settings changed. With `shards`, it trains on only that many. Epochs are chosen by greedy search, which is cheap.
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
  from: small
  set: {model.deep_output: true}
  decode: *beam
transformer:
  from: small
  set: {model.sequence: transformer, model.hidden: 192, train.phases.0.warmup: 0.3, train.phases.0.learning_rate: 2.0e-3}
  decode: *beam
self-critical:
  from: small
  phases:
    - {name: reward, objective: self_critical, temperature: 1, reference_weight: 0, learning_rate: 5.0e-4, decay: 1, epochs: 2, average: 0.3}
  decode: *beam
cooler samples:
  from: self-critical
  set: {train.phases.1.temperature: 0.6}
  decode: *beam
with references:
  from: cooler samples
  set: {train.phases.1.reference_weight: 0.05}
  decode: *beam
averaging:
  from: deep output
  set: {train.phases.0.average: 1}
  decode: *beam
tied embeddings:
  from: deep output
  set: {model.tie_embeddings: true}
  decode: *beam
label smoothing:
  from: deep output
  set: {train.phases.0.label_smoothing: 0.1}
  decode: *beam
scheduled sampling:
  from: deep output
  set: {train.phases.0.scheduled_sampling: 0.2}
  decode: *beam
five candidates:
  from: deep output
  decode: {candidates: 5}
no repeats:
  from: deep output
  decode: {skeleton_beam: 3, no_repeat: 3}
ensemble:
  from: deep output
  ensemble: [deep output, transformer]
  decode: *beam
few photos:
  shards: 5
  set:
    model: {projection: 256, embedding: 192, hidden: 256, attention: 96, attribute_hidden: 160, dropout: 0.3, deep_output: true}
    train: {batch_size: 16, validation_images: 256}
    train.phases: [{epochs: 10, patience: 10, learning_rate: 4.0e-3, decay: 0.9}]
    decode: {skeleton_beam: 1, attribute_beam: 1, skeleton_gamma: 0.1, attribute_gamma: 0.0}
    tune: {skeleton_gamma: [0.2, 0.6], attribute_gamma: [0.0, 0.5]}
  decode: *beam
few, tied:
  from: few photos
  set: {model.tie_embeddings: true}
  decode: *beam
few, smoothing:
  from: few photos
  set: {train.phases.0.label_smoothing: 0.1}
  decode: *beam
few, scheduled:
  from: few photos
  set: {train.phases.0.scheduled_sampling: 0.2}
  decode: *beam
few, cosine:
  from: few photos
  set: {train.phases.0.cosine: true, train.phases.0.warmup: 0.3}
  decode: *beam
few, transformer:
  from: few photos
  set: {model.sequence: transformer, model.hidden: 192, train.phases.0.warmup: 0.3, train.phases.0.learning_rate: 2.0e-3}
  decode: *beam
few, tied transformer:
  from: few, transformer
  set: {model.tie_embeddings: true}
  decode: *beam
