"""Synthetic questions, which templates make from a database's own names, foreign keys and values.

Spider has about 25 training questions for each database. That is too few to learn which table holds a column, or how
two tables join. A template is a function from a `Scope` to a question and its query.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from random import Random

from queries import run, schema_of

VERBS = ("Show", "List", "Find", "Return", "What are", "What is", "Give me")
AGGREGATES = {"avg": ["average", "mean"], "sum": ["total"], "max": ["maximum", "highest"], "min": ["minimum", "lowest"]}
COMPARISONS = {">": ["greater than", "above", "more than"], "<": ["less than", "below"], ">=": ["at least"]}
SUPERLATIVES = {" DESC": ["highest", "largest", "greatest"], "": ["lowest", "smallest"]}
DIRECTIONS = {" DESC": "descending", "": "ascending"}
NUMBERS = {"1": "one", "2": "two", "3": "three"}
MAX_VALUE_CHARS = 24


def words(name):
    """Return a table's or a column's name as words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()


def plural(name):
    return words(name).removesuffix("s") + "s"


def singular(name):
    return words(name).removesuffix("s")


def links_of(database, table):
    """Return how a table joins others, as (its column, the other table, that table's column)."""
    schema = schema_of(database)
    spelling = {name.lower(): name for name in schema}
    links = []
    for child in schema:
        for parent, column, key in run(database, 'SELECT "table", "from", "to" FROM pragma_foreign_key_list(?)', child):
            parent = spelling.get(parent.lower())
            if parent and child != parent and table in (child, parent):
                links.append((column, parent, key) if table == child else (key, child, column))
    return links


@dataclass
class Scope:
    """The tables that one query joins. A question is about the first, and its condition is on the last."""

    database: Path
    random: Random
    tables: list[str]
    source: str
    """The query's FROM clause."""

    @classmethod
    def draw(cls, database, random, joins):
        tables = [random.choice(list(schema_of(database)))]
        source = f"FROM {tables[0]}"
        for _ in range(joins):
            links = [link for link in links_of(database, tables[-1]) if link[1] not in tables]
            column, other, key = random.choice(links)
            source += f" JOIN {other} ON {tables[-1]}.{column} = {other}.{key}"
            tables.append(other)
        return cls(database, random, tables, source)

    @property
    def things(self):
        return plural(self.tables[0])

    def spelt(self, table, column):
        return f"{table}.{column}" if len(self.tables) > 1 else column

    def column(self, position=0, numeric=False):
        """Return a column of the table at this position, as the question and the query name it."""
        table = self.tables[position]
        columns = schema_of(self.database)[table]
        if numeric:
            columns = [name for name in columns if self._is_quantity(table, name)]
        name = self.random.choice(columns)
        return words(name), self.spelt(table, name)

    def columns(self):
        """Return one to three columns of the first table, in the same two ways."""
        drawn = dict(self.column() for _ in range(self.random.choice([1, 1, 2, 2, 3])))
        return " and ".join(drawn), ", ".join(drawn.values())

    def condition(self):
        """Return a condition on the last table, in the same two ways."""
        table = self.tables[-1]
        name = self.random.choice(schema_of(self.database)[table])
        value = self.random.choice(self._values(table, name))
        column = self.spelt(table, name)
        said = words(name)
        if len(self.tables) > 1 and singular(table) not in said:
            said = f"{singular(table)} {said}"
        if self._is_quantity(table, name):
            sign = self.random.choice(list(COMPARISONS))
            return f"with {said} {self.random.choice(COMPARISONS[sign])} {value}", f"{column} {sign} {value}"
        if not isinstance(value, str):
            return f"with {said} {value}", f"{column} = {value}"
        part = value.split()[0]
        forms = [
            (f'whose {said} is "{value}"', f"{column} = '{value}'"),
            (f"with {said} {value}", f"{column} = '{value}'"),
            (f"in {value}", f"{column} = '{value}'"),
            (f"whose {said} is not {value}", f"{column} != '{value}'"),
            (f"whose {said} contains '{part}'", f"{column} LIKE '%{part}%'"),
        ]
        return self.random.choices(forms, weights=[3, 3, 1, 1, 1])[0]

    def where(self):
        """Return a WHERE clause in the same two ways. A join always has one, or it would not be needed."""
        count = self.random.choice([1, 1, 1, 2] if len(self.tables) > 1 else [0, 0, 1, 1, 2])
        if not count:
            return "", ""
        said, clauses = zip(*(self.condition() for _ in range(count)), strict=True)
        joiner = self.random.choice([" and ", " or "])
        return " " + joiner.join(said), " WHERE " + joiner.upper().join(clauses)

    def pick(self, table):
        """Return a key of one of the tables of phrases above, and one of its phrases."""
        key = self.random.choice(list(table))
        return key, self.random.choice(table[key])

    def _values(self, table, column):
        rows = run(self.database, f'SELECT DISTINCT "{column}" FROM "{table}" LIMIT 50')
        return [value for (value,) in rows if re.fullmatch(rf"\w[\w .:-]{{0,{MAX_VALUE_CHARS}}}", str(value or ""))]

    def _is_quantity(self, table, column):
        is_key = re.search(r"id$|code|number|num$|no$", column.lower())
        return not is_key and any(isinstance(value, int | float) for value in self._values(table, column))


def listing(scope):
    (said, columns), (which, where) = scope.columns(), scope.where()
    return f"the {said} of all {scope.things}{which}", f"SELECT {columns} {scope.source}{where}"


def everything(scope):
    which, where = scope.where()
    return f"all information about the {scope.things}{which}", f"SELECT * {scope.source}{where}"


def distinct(scope):
    (said, column), (which, where) = scope.column(), scope.where()
    if scope.random.random() < 0.5:
        return f"the different {said} of {scope.things}{which}", f"SELECT DISTINCT {column} {scope.source}{where}"
    question = f"the number of distinct {said} of {scope.things}{which}"
    return question, f"SELECT count(DISTINCT {column}) {scope.source}{where}"


def count(scope):
    which, where = scope.where()
    return f"the number of {scope.things}{which}", f"SELECT count(*) {scope.source}{where}"


def aggregate(scope):
    (said, column), (which, where) = scope.column(numeric=True), scope.where()
    function, name = scope.pick(AGGREGATES)
    return f"the {name} {said} of {scope.things}{which}", f"SELECT {function}({column}) {scope.source}{where}"


def ordered(scope):
    (said, columns), (key_said, key) = scope.columns(), scope.column(-1)
    order = scope.random.choice(list(DIRECTIONS))
    question = f"the {said} of {scope.things} in {DIRECTIONS[order]} order of {key_said}"
    return question, f"SELECT {columns} {scope.source} ORDER BY {key}{order}"


def superlative(scope):
    (said, columns), (key_said, key) = scope.columns(), scope.column(-1, numeric=True)
    order, name = scope.pick(SUPERLATIVES)
    question = f"the {said} of the {singular(scope.tables[0])} with the {name} {key_said}"
    return question, f"SELECT {columns} {scope.source} ORDER BY {key}{order} LIMIT 1"


def grouped(scope):
    said, column = scope.column()
    counted = plural(scope.tables[-1])
    groups = f"{scope.source} GROUP BY {column}"
    digit, number = scope.random.choice(list(NUMBERS.items()))
    sign, name = scope.pick({">": ["more than"], ">=": ["at least"], "<": ["fewer than"]})
    forms = [
        (f"each {said} and the number of {counted}", f"SELECT {column}, count(*) {groups}"),
        (f"the {said} with the most {counted}", f"SELECT {column} {groups} ORDER BY count(*) DESC LIMIT 1"),
        (f"the {said} with the fewest {counted}", f"SELECT {column} {groups} ORDER BY count(*) LIMIT 1"),
        (f"the {said} with {name} {number} {counted}", f"SELECT {column} {groups} HAVING count(*) {sign} {digit}"),
    ]
    return scope.random.choice(forms)


def grouped_aggregate(scope):
    (key_said, key), (said, column) = scope.column(), scope.column(-1, numeric=True)
    function, name = scope.pick(AGGREGATES)
    query = f"SELECT {function}({column}), {key} {scope.source} GROUP BY {key}"
    return f"the {name} {said} for each {key_said}", query


def above_average(scope):
    (said, columns), (key_said, key) = scope.columns(), scope.column(numeric=True)
    query = f"SELECT {columns} {scope.source} WHERE {key} > (SELECT avg({key}) {scope.source})"
    return f"the {said} of {scope.things} whose {key_said} is above the average", query


def without(scope):
    said, columns = scope.random.choice([scope.columns(), scope.columns(), ("number", "count(*)")])
    column, other, key = scope.random.choice(links_of(scope.database, scope.tables[0]))
    query = f"SELECT {columns} {scope.source} WHERE {column} NOT IN (SELECT {key} FROM {other})"
    return f"the {said} of {scope.things} that do not have any {singular(other)}", query


# Each template, with the numbers of joins that it is drawn with.
TEMPLATES = {
    listing: [0, 0, 0, 1, 1, 1, 1, 2, 2],
    everything: [0],
    distinct: [0, 0, 1],
    count: [0, 0, 1, 2],
    aggregate: [0, 0, 1],
    ordered: [0, 0],
    superlative: [0, 0, 1],
    grouped: [0, 0, 0, 1, 1, 1],
    grouped_aggregate: [0, 1],
    above_average: [0],
    without: [0, 0],
}


def synthetic_tasks(database, how_many):
    """Return this many tasks about a database, each with a query that finds something."""
    random = Random(database.name)
    choices = [(template, joins) for template, of_template in TEMPLATES.items() for joins in of_template]
    tasks = {}
    while len(tasks) < how_many:
        template, joins = random.choice(choices)
        try:
            subject, query = template(Scope.draw(database, random, joins))
        except IndexError:  # The tables that were drawn have no such column, value or link to choose from.
            continue
        if run(database, f"SELECT 1 FROM ({query}) LIMIT 1"):
            verb = random.choice(VERBS)
            question = f"{verb} {subject}{'?' if verb.startswith('What') else '.'}"
            tasks[query] = {"prompt": question, "answer": query, "database": str(database)}
    return list(tasks.values())
