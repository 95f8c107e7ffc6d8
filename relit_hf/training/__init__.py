"""Everything that changes an adapter's weights."""
