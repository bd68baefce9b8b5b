"""An engine's prefix cache, told to routers over ZeroMQ in vLLM's KV-event format."""
