# NaN-NLI, on all training rows. Each member has 20 epochs. More regularisation scores lower on held-out rows.
preset: inference
members: 6
width: 64
heads: 2
thinking_steps: 2
overthink_rate: 0
halting: false
whiten_projection: false
dropout: 0.3
num_train_epochs: 120
validation_share: 0
