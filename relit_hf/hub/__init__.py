"""An adapter's files, in a local directory or on the Hub."""
