"""From rows to tokens, through the chat template and the tokenizer.

Start with `renderer`. It gets text from `chat_formatter`, which uses `template`, `template_check` and `turn_markers`,
and tokens from `batch_tokenizer`. `examples` fits the result to a length limit. The other renderers are for models that
write no text.
"""
