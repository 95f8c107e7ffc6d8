# TaxiNLI, regularised much like its 2,000 rows.
preset: inference
thinking_steps: 2
overthink_rate: 0
halting: false
consistency: 2
whiten_projection: false
weight_decay: 1.0
lr_scheduler_type: linear
learning_rate: 4e-3
num_train_epochs: 6
