# RuleTaker from 5,000 questions. Synthetic pretraining and swapped words make up for the few theories.
preset: deduction
max_rows: 5000
primer_contexts: -1
swap_words: true
learning_rate: 2e-3
weight_decay: 0.1
max_steps: 1000
