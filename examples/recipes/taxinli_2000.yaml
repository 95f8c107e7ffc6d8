# TaxiNLI from 2,000 rows, which need strong regularisation. More steps add nothing here. Each member has 14 epochs.
# Its pairs differ in many words, and a causal block without the contrast does better on held-out rows.
preset: inference
members: 6
width: 64
bidirectional_context: false
contrast: false
thinking_steps: 2
overthink_rate: 0
halting: false
consistency: 2
whiten_projection: false
weight_decay: 1.0
lr_scheduler_type: linear
learning_rate: 5e-3
num_train_epochs: 84
max_rows: 2000
