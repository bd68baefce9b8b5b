"""Takes a request to an engine, and to another if that one dies."""
