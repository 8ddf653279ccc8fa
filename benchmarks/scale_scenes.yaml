# The decoder of `large` on the encoder of `demo`, for generated scenes. See docs/results.md.
extends: large
encoder: {name: timm/resnet18.a1_in1k, size: 128, stage: 3, grid: 8, output: grid, bf16: false}
train.phases.0.epochs: 3
train.phases.1.epochs: 0
evaluate: {java: false}
