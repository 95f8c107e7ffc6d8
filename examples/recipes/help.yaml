# HELP. The settings were chosen on held-out training rows; this trains on all of them. Each member has 12 epochs.
preset: inference
members: 6
width: 64
heads: 2
thinking_steps: 2
overthink_rate: 0
halting: false
weight_decay: 1.0
lr_scheduler_type: linear
dropout: 0.4
learning_rate: 2e-3
num_train_epochs: 72
validation_share: 0
