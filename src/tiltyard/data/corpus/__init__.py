"""Plain text for pretraining: its passages, its tokenizer and its windows of tokens."""
