"""Chooses a back end, by its load and by what it has cached."""
