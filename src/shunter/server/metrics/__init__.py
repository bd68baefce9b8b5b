"""What the server counts, for Prometheus and in the JSON that vllm-i64's clients read."""
