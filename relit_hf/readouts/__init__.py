"""How the block's state reaches the logits."""
