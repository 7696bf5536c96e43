"""Each way to spell a conversation gives the tokens of the plain one, and what is not used is named."""

import json

import pandas as pd
import pytest
import tiny

from tiltyard import TiltyardError
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.holdout import Split, set_aside
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings, RenderSettings

ASK, SAY = {"role": "user", "content": "It's 2 and 3?"}, {"role": "assistant", "content": "five"}
SYSTEM, WRONG = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "six"}
CALL = {"name": "add", "arguments": {"to": 2}}
TOKENIZER = tiny.make_tokenizer()


def read(source):
    return read_rows(source, ReadSettings(), ReadReport())


def tokens(source, template=None, **options):
    """All the text of a row, and the trained part of it."""
    renderer = Renderer(TOKENIZER, RenderSettings(chat_template=template, **options))
    (branch,) = renderer.branches(*read([source] if isinstance(source, dict) else source))
    return renderer.detokenize(branch.ids), renderer.detokenize(branch.ids[branch.trained])


PLAIN = (f"<|im_start|>user\n{ASK['content']}<|im_end|>\n<|im_start|>assistant\nfive<|im_end|>", "five<|im_end|>")


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("row", [{"messages": [ASK, SAY]}, {"prompt": [ASK], "completion": [SAY]}])
def test_messages_in_the_cells_of_a_table_are_messages(tmp_path, spell, row):
    pd.DataFrame([{name: spell(cell) for name, cell in row.items()}]).to_csv(tmp_path / "a.csv", index=False)
    assert tokens(tmp_path / "a.csv") == PLAIN


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": PLAIN[0].removesuffix(PLAIN[1]), "completion": PLAIN[1] + "\n"},
        {"prompt": ASK["content"], "completion": PLAIN[1]},
        {"prompt": f"<s>[INST] {ASK['content']} [/INST]", "completion": "five</s>"},
        {"prompt": f"<start_of_turn>user\n{ASK['content']}<end_of_turn>\n<start_of_turn>model\n", "answer": "five"},
    ],
)
def test_a_row_that_is_already_templated_gets_one_template_and_one_terminator(row):
    assert tokens(row) == PLAIN


def test_a_templated_text_gets_no_second_terminator():
    assert tokens({"text": PLAIN[0] + "\n"})[0] == PLAIN[0]


@pytest.mark.parametrize(
    "turn",
    [
        {"thinking": "Count up."},
        {"reasoning": "Count up."},
        {"content": [{"type": "thinking", "thinking": "Count up."}, {"type": "text", "text": "five"}]},
        {"content": [{"type": "reasoning", "value": "Count up."}, {"type": "text", "value": "five"}]},
    ],
)
def test_reasoning_is_trained_as_reasoning_wherever_it_is_kept(turn):
    assert tokens({"messages": [ASK, SAY | turn]})[1] == "<think>\nCount up.\n</think>\n\nfive<|im_end|>"


@pytest.mark.parametrize("part", [{"type": "tool_call", "value": json.dumps(CALL)}, {"type": "tool_use", **CALL}])
def test_a_typed_part_may_be_a_tool_call(part):
    (row,) = read([{"messages": [ASK, SAY | {"content": [part]}]}])
    assert row.messages[1] == SAY | {"content": "", "tool_calls": [{"type": "function", "function": CALL}]}


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"masked": True}])
def test_a_masked_turn_is_shown_and_not_trained(mask):
    text, trained = tokens({"messages": [ASK, WRONG | mask, ASK, SAY]})
    assert ("six" in text, trained) == (True, PLAIN[1])


def test_a_key_that_is_not_understood_is_named(capsys):
    read([{"messages": [ASK, SAY | {"learn": False}]}])
    assert "the key 'learn' of assistant messages is not used" in capsys.readouterr().err


SKIPS = tiny.CHATML.replace("in messages", "in messages if m['role'] != 'system'")
RAISES = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.CHATML


@pytest.mark.parametrize("template", [SKIPS, RAISES], ids=["skips", "raises"])
def test_without_a_system_role_the_system_message_heads_the_users_turn(template):
    folded = PLAIN[0].replace("user\n", "user\nBe brief.\n\n"), PLAIN[1]
    assert tokens({"messages": [SYSTEM, ASK, SAY]}, template) == folded
    assert tokens({"messages": [ASK, SAY]}, template, system="Be brief.") == folded


def test_a_template_that_skips_a_message_is_refused_and_one_that_cuts_it_is_named(capsys):
    with pytest.raises(TiltyardError, match=r"row 1: the chat template leaves out message 1 \(user\)"):
        tokens({"messages": [ASK, WRONG | {"weight": 0}, ASK, SAY]}, tiny.CHATML.replace("messages", "messages[-2:]"))
    tokens({"messages": [ASK, SAY]}, tiny.CHATML.replace("m['content']", "m['content'].replace('2', '')"))
    assert "changes or leaves out some of the text of user messages" in capsys.readouterr().err


def test_pairs_of_whole_transcripts_keep_a_prompt_on_one_side_of_the_holdout():
    def transcript(topic, answer):
        return f"\n\nHuman: Tell me of {topic}.\n\nAssistant: {answer}"

    topics = ("owls", "tea", "ships", "rain")
    rows = read([{"chosen": transcript(one, at), "rejected": transcript(one, "No.")} for one in topics for at in "abc"])
    assert [message["content"] for message in rows[0].messages + rows[0].rejected] == ["Tell me of owls.", "a", "No."]
    kept, held = ({row.messages[0]["content"] for row in side} for side in set_aside(rows, 6, 0, Split()))
    assert (len(kept), len(held), kept & held) == (2, 2, set())
