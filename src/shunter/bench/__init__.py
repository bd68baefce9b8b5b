"""Measures a model or a running server, beside the limits of the machine."""
