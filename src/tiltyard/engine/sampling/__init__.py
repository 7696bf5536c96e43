"""The sampler, with its requests, its caches of keys and values, and its choice of the next token."""
