"""The `relit` command: its arguments and what it prints."""
