# StepGame. Few of its rows have many hops, so synthetic rows with a hint at each position teach the traversal.
preset: links
hide_rare_words: false
thinking_steps: 10
min_thinking_steps: 8
primer: places
primer_contexts: 40000
curriculum_steps: 1400
max_steps: 4000
