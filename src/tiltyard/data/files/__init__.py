"""From a file of any format to records, which are dicts of columns with the place that each came from.

Start with `records`, which defines the result. `sources` finds the files and hands each to the reader for its format:
`json_files`, `tables` (CSV and TSV), `sheets` (Excel), `frames` (Parquet, Arrow and tables in memory), `conll` or
`labelled_text` (fastText, and a folder for each label). `splits` chooses among files such as train.csv and test.csv.
"""
