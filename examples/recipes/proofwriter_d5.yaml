# Deep proofs from 3,000 questions, which are too few to learn rules from. Synthetic pretraining teaches those first.
preset: deduction
primer_contexts: -1
swap_words: true
learning_rate: 2e-3
weight_decay: 0.1
per_device_train_batch_size: 16
max_steps: 1000
validation_share: 0
