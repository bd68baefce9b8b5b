"""One model behind HTTP: its routes, its metrics and its page."""
