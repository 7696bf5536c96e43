"""The Lark rules for an answer's schema and for a row's tools, each known to compile. They need no tokenizer."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from tiltyard.contestants.grammar.json_rules import any_order_rules, ordered_rule
from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.schema import Schema, decoding_fault, grammar_fault
from tiltyard.data.answers.schema_parts import BadSchema, flattened, rewritten
from tiltyard.data.answers.tool_schemas import arguments_schema


class ToolRules(NamedTuple):
    """The names of some tools, and Lark rules in which `tool0`, `tool1` and so on match their arguments."""

    names: list[str]
    rules: str


def answer_rules(schema: Schema, in_order: bool = False) -> str:
    """Return Lark rules in which `answer` matches the values of a schema. Its keys are free unless `in_order`."""
    try:
        return _compiling_rules("answer", json.dumps(flattened(schema)), in_order=in_order)
    except BadSchema as error:
        raise TiltyardError(f"The schema cannot guide decoding: {error}. Simplify that part of it.") from error


def tool_rules(tools: list[dict[str, Any]]) -> ToolRules:
    """Return the rules for the arguments of each tool, which may come in any order.

    A tool's schema is seldom the user's own, so a keyword that cannot be enforced is passed over.
    """
    names = []
    rules = []
    for index, tool in enumerate(tools):
        names.append(tool["function"].get("name"))
        try:
            flat = rewritten(arguments_schema(tool["function"]), _without_unusable_pattern)
            rules.append(_compiling_rules(f"tool{index}", json.dumps(flat), is_tool=True))
        except BadSchema as error:
            raise TiltyardError(
                f"the schema of the tool {str(names[-1])[:100]!r} cannot guide decoding: {error}. Simplify it."
            ) from error
    return ToolRules(names, "\n".join(rules))


@lru_cache(maxsize=256)
def _compiling_rules(name: str, flat_json: str, is_tool: bool = False, in_order: bool = False) -> str:
    """Return rules that llguidance compiles, with keys in any order if it can. The schema is JSON, to be hashable."""
    flat = json.loads(flat_json)
    if not in_order:
        rules = any_order_rules(name, flat, is_tool)
        # These fail where one part allows no value, which llguidance forgives only when it sees the whole schema.
        if not grammar_fault(f"start: {name}\n{rules}"):
            return rules
    rules = ordered_rule(name, flat)
    if fault := grammar_fault(f"start: {name}\n{rules}"):
        raise BadSchema(fault.rpartition("failed to compile JSON schema: ")[2])
    return rules


def _without_unusable_pattern(part: Schema) -> Schema:
    """Return a subschema without a pattern that llguidance cannot read, such as one that looks ahead."""
    if "pattern" in part and decoding_fault({"type": "string", "pattern": part["pattern"]}):
        return {keyword: value for keyword, value in part.items() if keyword != "pattern"}
    return part
