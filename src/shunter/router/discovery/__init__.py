"""Finds the engines, and checks which of them are alive."""
