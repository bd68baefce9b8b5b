"""Shunter: an exact, deterministic and fast inference server."""
