"""From a file of any format to records, which are dicts of columns with the place that each came from.

Start with `records`, which defines the result. `sources` finds the files and hands each to the reader for its format:
`json_files`, `tables` (CSV and TSV), `sheets` (Excel) or `frames` (Parquet, Arrow and tables in memory).
"""
