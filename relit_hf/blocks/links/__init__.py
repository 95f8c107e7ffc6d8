"""The link block."""
