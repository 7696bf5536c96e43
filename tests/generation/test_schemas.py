"""A random model samples, so whatever is valid in its answers is the constraint's doing. jsonschema is the judge."""

import json
from typing import Literal

import jsonschema
import pytest
import tiny
from pydantic import BaseModel

import tiltyard
from tiltyard import TiltyardError
from tiltyard.contestants.grammar.masker import TokenMasker
from tiltyard.core.storage import read_log
from tiltyard.data.answers.schema import Checker, read_schema
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import RenderSettings
from tiltyard.scoring.json_metrics import fields
from tiltyard.scoring.tool_calls import call_subscores, expected_calls
from tiltyard.targets.structured import Json, ToolCalls


class Place(BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima", "Café"]
    near: bool = False


class Order(BaseModel, extra="forbid"):
    size: Literal[1, 2, 3]
    to: Place | None


SCHEMA = Order.model_json_schema()
SAMPLED = {"temperature": 1, "max_new_tokens": 80}
PARAMETERS = {"type": "dict", "properties": {"to": {"type": "float"}, "why": {"type": "any"}}, "required": ["to"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("add", "math.cut")]


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def asked(answer, **fields):
    return Row(
        messages=[{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}],
        tools=TOOLS,
        fields=fields,
    )


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
def test_every_sampled_answer_is_valid(models, tmp_path, architecture):
    out = tiltyard.predict(models(architecture), tiny.sums(12), tmp_path / "a.jsonl", schema=Order, **SAMPLED).out
    answers = [row["prediction"] for row in read_log(out)]
    assert len(set(answers)) > 3
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)


def test_a_schema_is_saved_with_the_model_and_binds_both_sides(llama, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"json_schema": {"schema": SCHEMA}}), encoding="utf-16")
    rows = [{"prompt": f"Order {at}", "answer": {"to": {"near": True, "city": "Oslo"}, "size": 2}} for at in range(40)]
    options = {"schema": tmp_path / "s.json", "holdout": 8, "full": True, "lr": 1e-2, "epochs": 8}
    result = tiltyard.sft(llama, rows, tmp_path / "run", **options)
    assert (result.duel.metric, result.duel.challenger) == ("json", 1)
    assert result.duel.figures["king"]["fits the schema"] == result.duel.figures["challenger"]["field to.city"] == 1
    (reply,) = tiltyard.chat(result.out, temperature=50).ask("Anything")
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert tiltyard.duel(llama, result.out, rows[:3], tmp_path / "duel").figures["challenger"]["fits the schema"] == 1


def test_a_training_answer_is_respelt_as_decoding_will_write_it():
    spelt = Checker(SCHEMA).in_schema_order('{"to":{"near":true,"city":"Caf\\u00e9"},\n"size":1}')
    assert spelt == '{"size": 1, "to": {"city": "Café", "near": true}}'
    assert follows(TokenMasker(renderer := Renderer(tiny.make_tokenizer(), RenderSettings()), 320), renderer, spelt, [])


def follows(guide, renderer, text, tools=TOOLS):
    allowed, ids = (
        guide.allowed(Row(tools=tools), ToolCalls() if tools else Json(SCHEMA)),
        renderer.answer_ids({"content": text}),
    )
    return all(allowed(ids[:at])[token] for at, token in enumerate(ids))


@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")])
def test_a_rows_tools_bind_its_calls_and_leave_its_words_free(special):
    renderer = Renderer(tiny.make_tokenizer(special=special), RenderSettings(), uses_tools=True)
    guide = TokenMasker(renderer, len(renderer.tokenizer))
    for text in ("No tool fits <this>.", call(to=1), f"I will.\n{call(to=1.5, why=[1])}\n{call('math.cut', to=2)}"):
        assert follows(guide, renderer, text), text
    for text in (call("other", to=1), call(), call(to="1"), call(to=1, more=2), call(to=1)[:-5], "<tool_call>"):
        assert not follows(guide, renderer, text), text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"type": "object",}', "is not valid JSON"),
        ('{"item": "lamp"}', "allows anything"),
        ('{"type": "thing"}', "is not a valid JSON Schema"),
        ('{"type": "array", "uniqueItems": true}', "cannot guide decoding"),
        ('{"$ref": "other.json"}', "cannot guide decoding"),
        ('{"items": ' * 70 + "{}" + "}" * 70, "at most 64 levels"),
    ],
    ids=range(6),
)
def test_a_schema_that_cannot_be_used_names_its_file(tmp_path, content, message):
    (tmp_path / "s.json").write_text(content)
    with pytest.raises(TiltyardError, match=rf"s\.json .*{message}"):
        read_schema(tmp_path / "s.json")


def test_a_row_that_breaks_the_schema_is_named_before_training(llama, tmp_path):
    with pytest.raises(TiltyardError, match=r"row 1: the answer breaks the schema: 4 is not one of .*\$\.size"):
        tiltyard.sft(llama, [{"prompt": "a", "answer": {"size": 4, "to": None}}], tmp_path, schema=SCHEMA)


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{"b": {"d": [1, 2], "c": true}, "a": 1.0}', 1),
        ('```json\n{"a": 1, "b": {"c": 1, "d": [1, 2]}}\n```', 2 / 3),
        ('{"a": 1, "b": {"c": true, "d": [1, 2]}, "e": null}', 3 / 4),
        ('{"a": 1}', 1 / 3),
        ("[]", 0),
        ("a is 1", None),
    ],
)
def test_fields_counts_wrong_missing_and_invented_ones(answer, score):
    assert fields(answer, '{"a": 1, "b": {"c": true, "d": [1, 2]}}') == score


BOTH = f"{call(to=1)}\n{call(to=2)}"


@pytest.mark.parametrize(
    ("answer", "reference", "parts"),
    [
        (f"Sure.\n{call(to=2.0)}{call(to=1)}", BOTH, [1, 1, 1]),
        (
            '[TOOL_CALLS] [{"name": "add", "arguments": "{\\"to\\": 2}"}, {"name": "add", "parameters": {"to": 1}}]',
            BOTH,
            [1, 1, 1],
        ),
        (
            "<tool_call>\n<function=add>\n<parameter=to>\n1\n</parameter>\n</function>\n</tool_call>",
            call(to=1),
            [1, 1, 1],
        ),
        (call(to=1) * 2, BOTH, [1, 1, 0]),
        (call(to=True), call(to=1), [1, 1, 0]),
        (call(to=1), BOTH, [1, 0, 0]),
        (call(to=1) + "<tool_call>{oops", call(to=1), [1, 0, 0]),
        (f"<think>{call(to=1)}</think>No.", call(to=1), [0, 0, 0]),
        ("I cannot.", "No tool fits.", [1]),
        ("I cannot.", "", [1]),
        (call(to=1), "[]", [0]),
        ('<tool_call>{"name": "add", "argu', "No tool fits.", [0]),
        ("<think>Perhaps I", "No tool fits.", [0]),
    ],
)
def test_calls_match_in_any_order_with_a_figure_for_calling_name_and_arguments(answer, reference, parts):
    assert list(call_subscores(answer, asked(reference)).values()) == parts


def test_a_row_with_no_reference_is_not_taken_for_no_call():
    assert expected_calls(Row(messages=[{"role": "user", "content": "q"}], tools=TOOLS)) is None


def first_accepted(value):
    if isinstance(value, dict):
        return {key: first_accepted(values[0]) for key, values in value.items() if values and values[0] != ""}
    return list(map(first_accepted, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("name", ["simple_python", "multiple", "irrelevance"])
def test_on_bfcl_an_accepted_call_is_right_and_a_spoilt_one_is_not(shared, tmp_path, name):
    def lines(path):
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    truths = {row["id"]: row["ground_truth"] for row in lines(shared / f"bfcl/possible_answer/BFCL_v4_{name}.json")}
    rows = [row | {"ground_truth": truths.get(row["id"], [])} for row in lines(shared / f"bfcl/BFCL_v4_{name}.json")]
    for row in rows:
        calls = [(tool, first_accepted(accepted)) for one in row["ground_truth"] for tool, accepted in one.items()]
        row["good"] = json.dumps([{"name": tool, "arguments": given} for tool, given in calls])
        row["bad"] = json.dumps([{"name": tool, "arguments": given | {"?": 1}} for tool, given in calls or [("x", {})]])
    result = tiltyard.duel("column:good", "column:bad", rows, tmp_path, metric="tool-calls")
    assert (result.challenger, result.king) == (1, 0) and result.n > 0.9 * len(rows)
    assert result.figures["king"] == ({"calling": 1, "name": 1, "arguments": 0} if truths else {"calling": 0})
    renderer = Renderer(tiny.make_tokenizer(), RenderSettings(), uses_tools=True)
    guide = TokenMasker(renderer, len(renderer.tokenizer))
    assert all(follows(guide, renderer, "No.", [{"function": one} for one in row["function"]]) for row in rows)
