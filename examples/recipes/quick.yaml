# The fastest recipe for a first result on facts and rules.
preset: deduction
thinking_steps: 3
learning_rate: 5e-3
muon_momentum: 0.9
weight_decay: 0.1
max_steps: 500
