"""The attention block."""
