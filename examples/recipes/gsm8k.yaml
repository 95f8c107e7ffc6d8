# Worked answers of GSM8K. Two steps leave time for a wider block and more feature layers.
preset: text
taps: [0, 0.4, 0.6, 0.7, 0.8, 0.9]
width: 224
heads: 7
thinking_steps: 2
overthink_rate: 0
halting: false
dropout: 0.35
weight_decay: 0.6
lr_scheduler_type: linear
per_device_train_batch_size: 16
num_train_epochs: 5
