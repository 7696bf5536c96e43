"""Whatever can answer a row: a language model, an encoder, an endpoint, a column or a function."""
