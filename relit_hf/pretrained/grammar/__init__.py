"""The closed grammar with which the verifier parses sentences into rules and questions into goals."""
