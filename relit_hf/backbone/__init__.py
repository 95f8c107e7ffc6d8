"""The frozen decoder."""
