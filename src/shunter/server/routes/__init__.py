"""The routes of a model's server, one subject to a file."""
