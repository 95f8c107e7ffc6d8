# CLUTRR. The two names in a training question reveal its answer, so names are masked, and only one sends messages.
# The synthetic stories are longer than the training rows, and have hints.
preset: links
sentence_order: true
single_source: true
name_dropout: 1.0
reading_width: 64
dropout: 0.1
thinking_steps: 9
min_thinking_steps: 7
primer: families
primer_contexts: 12000
weight_decay: 0.1
per_device_train_batch_size: 32
max_steps: 4000
