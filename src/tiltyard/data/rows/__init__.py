"""From a file's records to rows of messages, and from rows to a holdout."""
