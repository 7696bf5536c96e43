"""From a file's records to rows of messages, and from rows to a holdout.

Start with `row`, which defines the result. `layouts` builds rows from records, with the help of `cells`, `messages`,
`transcripts`, `pairs` and `request_logs`. `feedback`, `dedup` and `holdout` work on finished rows.
"""
