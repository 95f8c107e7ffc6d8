"""The kinds of block that can run at each thinking step."""
