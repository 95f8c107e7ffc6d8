"""From rows to batches, and from results to files."""
