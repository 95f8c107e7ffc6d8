# Listing all that follows about a person. The answers are free text, which copies words from the context.
preset: links
pointer: true
swap_words: true
max_steps: 1500
