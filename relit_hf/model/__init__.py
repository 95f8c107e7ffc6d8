"""The Transformers model."""
