"""The kinds of fault that are put into a program. Each changes one line.

A kind is a function from a node of the syntax tree, and the program's variables, to the wrong texts that could stand in
the node's place.
"""

import ast
from collections import defaultdict

OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.Div: "*", ast.FloorDiv: "%", ast.Mod: "//", ast.Pow: "*"}
COMPARISONS = {
    ast.Eq: ["!="],
    ast.NotEq: ["=="],
    ast.Lt: [">", "<="],
    ast.Gt: ["<", ">="],
    ast.LtE: ["<"],
    ast.GtE: [">"],
    ast.In: ["not in"],
    ast.NotIn: ["in"],
}
FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any", "sum": "len", "len": "sum", "map": "filter"}
FUNCTIONS |= {"filter": "map", "tuple": "list", "list": "tuple", "int": "str", "str": "int", "sorted": "list"}
text = ast.unparse


def operand(node):
    """Return a node's text, in brackets if it has an operator of its own."""
    return f"({text(node)})" if isinstance(node, ast.BinOp | ast.BoolOp | ast.Compare | ast.IfExp) else text(node)


def wrong_operator(node, variables):
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        yield f"({operand(node.left)} {OPERATORS[type(node.op)]} {operand(node.right)})"
    if isinstance(node, ast.AugAssign) and type(node.op) in OPERATORS:
        yield f"{text(node.target)} {OPERATORS[type(node.op)]}= {text(node.value)}"


def wrong_comparison(node, variables):
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        for sign in COMPARISONS.get(type(node.ops[0]), ()):
            yield f"({operand(node.left)} {sign} {operand(node.comparators[0])})"


def wrong_logic(node, variables):
    if isinstance(node, ast.BoolOp):
        yield "(" + (" or " if isinstance(node.op, ast.And) else " and ").join(map(operand, node.values)) + ")"
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield str(not node.value)


def wrong_number(node, variables):
    if isinstance(node, ast.Constant) and type(node.value) is int and node.value <= 2:
        yield str(node.value - 1 if node.value else 1)


def wrong_variable(node, variables):
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in variables:
        yield from sorted(variables - {node.id})


def missing_term(node, variables):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub) and text(node.right) == "1":
        yield operand(node.left)


def extra_term(node, variables):
    if isinstance(node, ast.Call) and text(node.func) == "len":
        yield f"({text(node)} - 1)"
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name):
        yield f"{operand(node.value)}[{node.slice.id} + 1]"


def missing_call(node, variables):
    if isinstance(node, ast.Call) and text(node.func) in ("len", "list", "tuple", "int", "str", "sum") and node.args:
        yield operand(node.args[0])


def missing_return(node, variables):
    if isinstance(node, ast.Return) and node.value:
        yield text(node.value)


def wrong_function(node, variables):
    if isinstance(node, ast.Name) and node.id in FUNCTIONS and node.id not in variables:
        yield FUNCTIONS[node.id]


def swapped_operands(node, variables):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub | ast.Div | ast.FloorDiv | ast.Mod):
        yield f"({text(ast.BinOp(node.right, node.op, node.left))})"
    if isinstance(node, ast.Call) and len(node.args) == 2:
        yield text(ast.Call(node.func, node.args[::-1], node.keywords))


def negated_condition(node, variables):
    if isinstance(node, ast.Compare):
        yield f"(not {text(node)})"


def overwritten_total(node, variables):
    if isinstance(node, ast.AugAssign):
        yield f"{text(node.target)} = {text(node.value)}"


TRAINED_KINDS = (
    *(wrong_operator, wrong_comparison, wrong_logic, wrong_number, wrong_variable),
    *(missing_term, extra_term, missing_call, missing_return),
)
HELD_OUT_KINDS = (wrong_function, swapped_operands, negated_condition, overwritten_total)


def changed_lines(program, kinds):
    """Return for each kind's name all the (line number, new line) that it can make of a program in `ast`'s layout."""
    lines = program.splitlines()
    nodes = list(ast.walk(ast.parse(program)))
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    changes = defaultdict(list)
    for kind in kinds:
        for node in nodes:
            for wrong in kind(node, variables):
                line = lines[node.lineno - 1]
                spliced = line[: node.col_offset] + wrong + line[node.end_col_offset :]
                # Laying the program out again drops needless brackets, which would give the fault away.
                new_line = text(ast.parse(with_line(program, node.lineno, spliced))).splitlines()[node.lineno - 1]
                if new_line != line:
                    changes[kind.__name__].append((node.lineno, new_line))
    return changes


def with_line(program, number, line):
    """Return a program with another line at this number, counted from 1."""
    lines = program.splitlines()
    lines[number - 1] = line
    return "\n".join(lines)
