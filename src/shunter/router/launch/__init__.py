"""Starts engines, as child processes or on Ray."""
