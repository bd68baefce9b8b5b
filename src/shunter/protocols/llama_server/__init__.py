"""llama-server's own routes, and the fields that it adds to OpenAI's."""
