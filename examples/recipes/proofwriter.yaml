# ProofWriter from random weights. A proof takes about one step for each rule, so this has more steps than the preset.
preset: deduction
width: 96
heads: 3
thinking_steps: 7
min_thinking_steps: 4
swap_words: true
weight_decay: 0.1
max_steps: 4500
