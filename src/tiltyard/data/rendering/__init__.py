"""From rows to tokens, through the chat template and the tokenizer."""
