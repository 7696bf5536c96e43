"""Files to rows, and rows to tokens.

Data takes three forms, and a subpackage makes each:

1. `files` reads a `Record`, which is one row's columns as the file has them;
2. `rows` turns that into a `Row`, a conversation or a plain text. `rows.layouts.read_rows` does these two steps;
3. `rendering` turns that into an `Example`, which has token ids and a loss mask.

`cache` keeps large data on disk, `images` puts images into rows, `answers` reads labels, scores and JSON Schemas,
`spans` reads named entities and the like, and `corpus` reads text for pretraining.

An argument called `dropped` is a `ReadReport`, which counts the rows that are left out. One called `where` is a row's
file and line. A *logged* column holds what some model answered, as `--king column:NAME` says, and is no reference.
"""
