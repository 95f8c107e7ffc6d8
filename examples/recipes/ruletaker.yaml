# RuleTaker from random weights. Its relations need a wider block and convolution, and its data is too large to overfit.
preset: deduction
width: 128
conv_size: 8
thinking_steps: 7
min_thinking_steps: 4
weight_decay: 0.1
per_device_train_batch_size: 12
max_steps: 12000
