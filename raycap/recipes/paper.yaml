# Skeleton Key as the paper has it, at a size for a laptop.
# The papers' other recipes start here.
text:
  language: en
  written: false
  rare_words: false
encoder:
  size: 224
  int8: false
model:
  attribute_context: false
  trailing_attributes: false
train:
  select_by: CIDEr
decode:
  attribute_words: 5
  no_repeat: 0
  repeat_penalty: 0.0
