"""The state of sequences, and the prefix cache: one manager for each kind of state."""
