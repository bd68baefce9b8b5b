"""OpenAI's chat and text completions, and vllm-i64's batches of them."""
