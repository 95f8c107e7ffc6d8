# bAbI, all twenty tasks in one adapter. Its stories need the order of their sentences, and two tasks need plurals.
# Most answers are words of the story: with the pointer and masked names, the block finds them by their links.
# Most tasks are solved within two epochs, so later epochs favor the rows that are not.
preset: links
sentence_order: true
stemmer: lemmas
pointer: true
decode_first_token: true
name_dropout: 0.6
loss_weighted_sampling: true
weight_decay: 0.1
per_device_train_batch_size: 24
max_steps: 6750
