"""A chat in a terminal, or in a pipeline."""
