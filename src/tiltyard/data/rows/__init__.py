"""From a file's records to rows of messages, and from rows to a holdout.

Start with `row`, which defines the result, and `layouts`, whose `read_rows` is the entry point. The rest do four jobs:

- Plan how to read a table whose columns have unusual names, from a sample of it: `column_guess` makes a `column_plan`.
  It asks `text_columns` and `label_columns`, which go by `column_names`, `column_contents` and `joined_tags`.
- Turn one record into a row: `build_row`, with `record_columns` and `cells`. `messages`, `transcripts`, `pairs`,
  `text_pairs`, `span_rows` and `request_logs` each read one form of content.
- Check and filter the rows' answers: `answer_columns`, `blank_answers`, `feedback`, `label_names` and `logged_jobs`.
- Hold rows out: `holdout`, which keeps related rows together by `dedup`, `greetings`, `groups`, `dates` and `metadata`.
"""
