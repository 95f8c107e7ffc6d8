"""`relit train`: the preset search, recipes, the time budget and baselines."""
