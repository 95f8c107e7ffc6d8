"""The HTTP server behind `relit serve`."""
