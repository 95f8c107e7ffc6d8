# The paper's own setting for this task: its backbone, its method and its number of training rows.
# Unmeasured on TinyLlama. The values that the paper leaves open are explained in docs/paper.md.
backbone: TinyLlama/TinyLlama-1.1B-Chat-v1.0
preset: paper
max_rows: 200
round_steps: 3
thinking_steps: 12
heads: 16
optim: adamw_torch
learning_rate: 1e-4
weight_decay: 0.1
num_train_epochs: 20
