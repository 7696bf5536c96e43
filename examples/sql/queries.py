"""Run, read and rewrite Spider's queries."""

import re
import sqlite3
from contextlib import closing

TOKEN = re.compile(r"'[^']*'|\"[^\"]*\"|[\w.*]+|[<>!]=|<>|\S")
KEYWORDS = """select distinct from join on as where and or not in like between group order by having asc desc limit
union intersect except""".split()  # noqa: SIM905
MAX_INSTRUCTIONS = 10**8
FUNCTIONS = ("count", "sum", "avg", "min", "max")


def run(database, query, *values):
    """Return a query's rows, or None if it fails or takes too long."""
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_progress_handler(lambda: True, MAX_INSTRUCTIONS)
        try:
            return connection.execute(query, values).fetchall()
        except sqlite3.Error:
            return None


def tables_read(query, tables):
    """Return those of the `tables` that a query reads, in the order in which it names them."""
    spelling = {table.lower(): table for table in tables}
    named = re.findall(r"\b(?:from|join)\s+(\w+)", query.lower())
    return [spelling[name] for name in dict.fromkeys(named) if name in spelling]


def normal_form(query, schema):
    """Return a query with no aliases, single quotes, one spacing, and names spelt as in the `schema`.

    Spider's authors each wrote in their own way. A small model learns faster where it can copy every name from a tool's
    result. The rewrite goes by the text alone, so the caller must check that the result stays the same.
    """
    aliases = {alias.lower(): table for table, alias in re.findall(r"(?i)(\w+)\s+as\s+(t\d+)\b", query)}
    query = re.sub(r"(?i)\s+as\s+t\d+\b", "", query)
    tables = {table.lower(): table for table in schema}
    columns = {column.lower(): column for table in tables_read(query, schema)[::-1] for column in schema[table]}

    def respell(token, previous):
        lower = token.lower()
        if token.startswith('"') and "'" not in token:
            return f"'{token[1:-1]}'"
        if lower in KEYWORDS:
            return token.upper()
        if lower in FUNCTIONS:
            return lower
        if previous.lower() in ("from", "join"):
            return tables.get(lower, token)
        qualifier, _, column = lower.rpartition(".")
        if table := tables.get(aliases.get(qualifier, qualifier).lower()):
            return f"{table}.{next((name for name in schema[table] if name.lower() == column), column)}"
        return columns.get(lower, token)

    tokens = TOKEN.findall(query)
    text = ""
    for previous, token in zip(["(", *tokens], tokens, strict=False):
        is_joined = previous == "(" or token in (")", ",") or (token == "(" and previous.lower() in FUNCTIONS)
        text += ("" if is_joined else " ") + respell(token, previous)
    return text
