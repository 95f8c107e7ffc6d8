# ParaRules. Its paraphrases need a deeper layer beside the embeddings, and its pronouns need the previous sentence.
preset: links
taps: [0, 0.2]
stemmer: lemmas
previous_sentence: true
width: 64
reading_width: 96
dropout: 0.2
per_device_train_batch_size: 16
max_steps: 600
validation_share: 0
