# ProofWriter from 5,000 questions. Swapped words make up for the few theories.
preset: deduction
max_rows: 5000
thinking_steps: 7
min_thinking_steps: 4
swap_words: true
max_steps: 2500
