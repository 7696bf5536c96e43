import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tiltyard import TiltyardError
from tiltyard.data.rendering.examples import encode_answer_row, render_rows, require_examples
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import RenderSettings

# Like Qwen3's, it removes the reasoning of every turn but the last.
FORGETFUL = tiny.CHATML.replace("m['content']", "(m['content'] if loop.last else m['content'].split('</think>')[-1])")
# Like R1-Distill's, it removes all reasoning, and opens the tag itself.
OPENING = tiny.CHATML.replace("m['content']", "m['content'].split('</think>')[-1]").replace(
    "assistant\n'", "assistant\n<think>\n'"
)
CHATML = Renderer(tiny.make_tokenizer(), RenderSettings())


def renderer(template=tiny.CHATML, bos=False, tools=False, **options):
    return Renderer(tiny.make_tokenizer(template, bos), RenderSettings(**options), uses_tools=tools)


def chat(*texts):
    return Row(messages=[{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)])


def trained(renderer, row):
    return [renderer.detokenize(branch.ids[branch.trained]) for branch in renderer.branches(row)]


def test_assistant_tokens_and_one_terminator_are_trained_though_it_is_also_the_padding():
    row = chat("one", "two", "three", "yes")
    assert trained(CHATML, row) == ["two<|im_end|>yes<|im_end|>"]
    stock = CHATML.tokenizer.apply_chat_template(row.messages, return_dict=False)
    assert CHATML.branches(row)[0].ids.tolist() == stock[:-1]
    assert trained(CHATML, Row(text="a b")) == trained(CHATML, Row(text="a b<|im_end|>")) == [" b<|im_end|>"]


@pytest.mark.parametrize("template", ["{{ bos_token }}" + tiny.CHATML, None])
def test_there_is_one_bos_where_the_model_has_one(template):
    with_bos, row = renderer(template, bos=True), chat("one", "two")
    for ids in (with_bos.branches(row)[0].ids, with_bos.prompt(row.prompt), with_bos.branches(Row(text="<s>a"))[0].ids):
        assert [at for at, token in enumerate(ids) if token == 3] == [0]
    assert 3 not in renderer(None).branches(row)[0].ids


def test_an_answer_follows_the_very_tokens_that_sampling_sees():
    """The prompt ends with a newline, the answer is made of them, and two make one token."""
    row = chat("one", "\n\nyes")
    prompt, branch = CHATML.prompt(row.prompt), CHATML.branches(row)[0]
    assert CHATML.tokenizer.apply_chat_template(row.messages, return_dict=False)[: len(prompt)] != prompt
    assert branch.ids[~branch.trained].tolist() == prompt
    assert trained(CHATML, row) == ["\n\nyes<|im_end|>"]


TEXT = st.lists(st.sampled_from(["\n", " ", "the", "s", "é", "<|im_end|>", "<|im_start|>", "{{ 1 }}"]), max_size=5).map(
    "".join
)


@given(st.lists(st.tuples(TEXT, TEXT.filter(str.strip)), min_size=1, max_size=3))
def test_every_answer_is_trained_once_and_no_text_forges_a_turn(turns):
    row = chat(*(text for turn in turns for text in turn))
    assert "".join(trained(CHATML, row)) == "".join(f"{answer}<|im_end|>" for _, answer in turns)
    ids = CHATML.branches(row)[-1].ids.tolist()
    assert ids.count(1) == ids.count(2) == 2 * len(turns)


def test_reasoning_survives_templates_that_remove_it():
    row = chat("q", "<think>\none</think>a", "r", "<think>\ntwo</think>b")
    forgetful = renderer(FORGETFUL)
    assert trained(forgetful, row) == ["<think>\none</think>a<|im_end|>", "<think>\ntwo</think>b<|im_end|>"]
    assert "one" not in forgetful.detokenize(forgetful.branches(row)[1].ids)
    assert trained(renderer(OPENING), row) == ["one</think>a<|im_end|>", "two</think>b<|im_end|>"]


def test_rows_that_do_not_fit_are_counted_and_none_left_is_an_error():
    rows = [chat("x" * 50, "a"), chat("q", " "), chat("q"), chat("", "a"), chat("q", "a", "x" * 50, "b")]
    (example,) = render_rows(rows, CHATML, 30, dropped := ReadReport())
    assert dropped.counts == {"longer than 30 tokens": 1, "with nothing to train": 2, "with an empty prompt": 1}
    assert example.shortened
    assert example.branches[0].ids.tolist() == CHATML.branches(chat("q", "a"))[0].ids.tolist()
    with pytest.raises(TiltyardError, match="1 row longer than 30 tokens"):
        require_examples([], dropped)


def test_turns_far_past_the_limit_are_never_rendered():
    """The template refuses a long conversation, so it would tell."""
    picky = renderer("{{ raise_exception('too far') if messages | length > 20 else '' }}" + tiny.CHATML)
    assert encode_answer_row(chat(*["q", "a"] * 5000), picky, 30).shortened


def test_long_text_is_cut_into_windows_that_predict_every_token_once():
    row = Row(text="x y z " * 20)
    windows = encode_answer_row(row, CHATML, 16).branches
    assert max(map(len, windows)) == 16
    assert [token for part in windows for token in part.ids[part.trained]] == CHATML.document(row.text)[1:]


def test_a_template_that_drops_tool_calls_is_extended_and_works_in_plain_transformers(capsys):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    row = chat("q", "", "2", "done")
    row.messages[1]["tool_calls"], row.messages[2]["role"], row.tools = [call], "tool", [call]
    tools = renderer(tools=True)
    assert "drops tool calls" in capsys.readouterr().err
    expected = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>done<|im_end|>'
    assert trained(tools, row) == [expected]
    stock = tools.tokenizer.apply_chat_template(row.messages, row.tools, chat_template=tools.template, tokenize=False)
    assert stock == tools.detokenize(tools.branches(row)[0].ids) + "\n"


def test_the_system_prompt_and_the_template_can_be_replaced(tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    own = renderer(chat_template=str(tmp_path / "t.jinja"), system="{{ 1 }}'\"")
    assert own.prompt_text([{"role": "system", "content": "old"}, *chat("q").messages]) == "[{{ 1 }}'\"][q]"
    stock = own.tokenizer.apply_chat_template(chat("q").messages, chat_template=own.template, tokenize=False)
    assert stock == "[{{ 1 }}'\"][q]"
