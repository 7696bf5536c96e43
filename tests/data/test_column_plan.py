"""Columns are told by what they hold, and the task by the answers."""

import csv
import json

import pytest
import tiny

import tiltyard
from tiltyard import TiltyardError
from tiltyard.data.rows.label_names import refuse_numbers_for_names, settings_to_match, with_names_from
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.text_pairs import join_pair
from tiltyard.methods.settings import InspectSettings
from tiltyard.targets.choose import target_from_rows
from tiltyard.targets.infer import infer_task
from tiltyard.targets.summary import summarise

TEXTS = [f"Hello, where is my order number {number}?" for number in range(60)]
LABELS = [("late", "question", "card arrival")[number % 3] for number in range(60)]
TAGS = [([], ["late"], ["late", "damaged"], ["damaged", "lost"], ["lost"])[number % 5] for number in range(60)]
IDS = list(range(100, 160))
REGIONS = [("north", "south")[number % 2] for number in range(60)]


def read(source, **options):
    return read_rows(source, InspectSettings(model="", data="", **options), ReadReport())


def table(path, columns, header=None, delimiter=",", title=()):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [*title, *([header] if header else []), *zip(*columns, strict=True)]
        )
    return path


def seen(rows):
    return [row.prompt[-1]["content"] for row in rows], [row.answer for row in rows]


@pytest.mark.parametrize("options", [{}, {"labels": "auto"}])
@pytest.mark.parametrize(
    ("name", "columns", "header", "more"),
    [
        ("a.csv", [TEXTS, LABELS], ["sentence", "label"], {}),
        ("a.csv", [IDS, TEXTS, REGIONS, LABELS], ["id", "review", "region", "sentiment"], {}),
        ("a.csv", [TEXTS, LABELS], ["Body", "Category"], {"delimiter": ";"}),
        (
            "a.csv",
            [IDS, LABELS, TEXTS],
            ["Nr", "Abteilung", "Nachricht"],
            {"delimiter": ";", "title": [["Export"], []]},
        ),
        ("a.csv", [TEXTS, LABELS], ["What is your problem with the order?", "Team"], {}),
        ("a.csv", [TEXTS, LABELS, LABELS[::-1]], ["query", "intent", "predicted_intent"], {}),
        ("a.csv", [TEXTS, [number % 3 for number in range(60)], LABELS], ["text", "target", "target_name"], {}),
        ("a.csv", [TEXTS, LABELS], None, {}),
        ("a.csv", [TEXTS, LABELS], None, {"delimiter": ";"}),
        ("a.csv", [IDS, LABELS, TEXTS], None, {}),
        ("a.csv", [TEXTS, LABELS], None, {"delimiter": "\t"}),
        ("a.txt", [LABELS, TEXTS], None, {"delimiter": "\t"}),
        ("a.txt", [TEXTS, LABELS], ["sentence", "label"], {"delimiter": "\t"}),
    ],
)
def test_a_text_and_its_label_are_found_under_any_names(tmp_path, name, columns, header, more, options):
    rows = read(table(tmp_path / name, columns, header, **more), **options)
    assert seen(rows) == (TEXTS, LABELS)
    assert infer_task(rows) == "label"


@pytest.mark.parametrize(
    "shaped",
    [
        lambda rows: {"version": 2, "rows": rows},
        lambda rows: {f"id{number}": row for number, row in enumerate(rows)},
        lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        lambda rows: {name: {str(number): row[name] for number, row in enumerate(rows)} for name in rows[0]},
    ],
)
def test_json_tables_need_no_known_column(tmp_path, shaped):
    rows = [{"utterance": text, "intent": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    (tmp_path / "a.json").write_text(json.dumps(shaped(rows)))
    assert seen(read(tmp_path / "a.json")) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        *((["tags"], [[mark.join(tags) for tags in TAGS]]) for mark in (",", ", ", "|", ";")),
        (["labels"], [list(map(str, TAGS))]),
        (["label"], [["|".join(tags) for tags in TAGS]]),
        (["Themen"], [[",".join(tags) for tags in TAGS]]),
        (["late", "damaged", "lost"], [[int(tag in tags) for tags in TAGS] for tag in ("late", "damaged", "lost")]),
        (["late", "damaged", "lost"], [["x" * (tag in tags) for tags in TAGS] for tag in ("late", "damaged", "lost")]),
    ],
)
def test_tags_are_read_however_a_table_holds_them(tmp_path, header, columns):
    rows = read(table(tmp_path / "a.csv", [IDS, TEXTS, *columns], ["id", "comment_text", *header]))
    assert [json.loads(row.answer) for row in rows] == TAGS
    line = summarise(rows, target_from_rows(rows), "micro-f1")
    assert line == "60 texts with 0 to 2 of 3 tags each; scored by micro-F1."


def test_joined_tags_are_found_though_no_two_cells_are_the_same(tmp_path):
    cells = [", ".join(f"tag{bit}" for bit in range(6) if number >> bit & 1) for number in range(1, 61)]
    rows = read(table(tmp_path / "a.csv", [TEXTS, cells], ["Nachricht", "Themen"]))
    assert [json.loads(row.answer) for row in rows] == [cell.split(", ") for cell in cells]


def test_a_missing_list_is_no_tags_unless_other_rows_have_empty_lists():
    records = [{"text": text} | ({"intents": tags} if tags else {}) for text, tags in zip(TEXTS, TAGS, strict=True)]
    assert read(records)[0].answer == "[]"
    assert read([*records, {"text": "None here.", "intents": []}])[0].answer == ""


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["Loans, cards, or other", "Debt", "Mortgage"], {}),
        (["billing|refund", "billing|other", "tech|other"], {}),
        (["a,b", "a", "b"], {"task": "label"}),
    ],
)
def test_a_label_with_a_separator_in_it_stays_whole(labels, options):
    records = [{"text": text, "label": labels[number % 3]} for number, text in enumerate(TEXTS)]
    assert [row.answer for row in read(records, **options)] == labels * 20


def test_columns_of_marks_that_never_share_a_row_are_one_label():
    records = [
        {"text": text} | {name: name == label for name in LABELS} for text, label in zip(TEXTS, LABELS, strict=True)
    ]
    assert seen(read(records)) == (TEXTS, LABELS)


def test_a_subject_goes_above_the_body_and_an_explanation_is_never_read():
    records = [
        {
            "Subject": f"About order {number} today",
            "Body": TEXTS[number],
            "Queue": label,
            "Reason": f"It is {label} {number} times",
        }
        for number, label in enumerate(LABELS)
    ]
    assert seen(read(records)) == ([f"About order {number} today\n\n{TEXTS[number]}" for number in range(60)], LABELS)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("sentence1", "sentence2"), {}),
        (("sentence1", "sentence2"), {"prompt_column": "sentence1", "answer_column": "label"}),
        (("sentence_A_en", "sentence_B_en"), {}),
        (("question", "sentence"), {}),
        (("claim", "evidence"), {}),
    ],
)
def test_both_texts_of_a_pair_are_read(names, options):
    pairs = [
        ("The shop opens at nine.", "It opens at 9.", "same"),
        ("The shop is open.", "It never opens.", "different"),
    ]
    rows = read([dict(zip((*names, "label"), pair, strict=True)) for pair in pairs], **options)
    assert seen(rows) == ([join_pair(*pair[:2]) for pair in pairs], ["same", "different"])


def test_what_is_ambiguous_is_said_with_its_flag(tmp_path, capsys):
    stars = [number % 5 + 1 for number in range(60)]
    path = table(tmp_path / "a.csv", [TEXTS, stars, REGIONS], ["review", "stars", "region"])
    for options in ({}, {"text_column": "review", "answer_column": "stars"}):
        assert seen(read(path, **options)) == (TEXTS, list(map(str, stars)))
    assert infer_task(read(path)) == "label"
    notes = capsys.readouterr().err
    assert "stars as its answer. If the answer is region, name it with --answer-column" in notes
    assert "whole numbers from 1 to 5, and are read as labels" in notes
    assert "--task score" in notes
    assert not any(row.has_answer for row in read(path, answer_column="none"))


def test_two_columns_that_give_different_labels_of_one_kind_are_an_error(tmp_path):
    path = table(tmp_path / "a.csv", [TEXTS, LABELS, LABELS[::-1]], ["sentence", "label_anna", "label_ben"])
    with pytest.raises(TiltyardError, match=r"label_anna, label_ben could each be the answer.*--answer-column"):
        read(path)


def test_a_models_logged_answers_and_a_texts_source_are_never_taken_for_labels(tmp_path):
    assert not read(table(tmp_path / "a.csv", [TEXTS, LABELS], ["text", "prediction"]), labels="auto")[0].has_answer
    assert read(table(tmp_path / "b.csv", [TEXTS, REGIONS], ["text", "source"]))[0].text == TEXTS[0]


@pytest.mark.parametrize(
    ("column", "answers", "task"),
    [
        ("score", ["1", "2", "3", "5"], "score"),
        ("Wert", ["1,5", "2,25", "3", "4,75"], "score"),
        ("label", ["0", "1"], "label"),
        ("answer", ["12", "7", "30"], "text"),
        ("answer", ["yes", "no"], "label"),
    ],
)
def test_the_task_follows_from_the_answers(column, answers, task):
    records = [{"sentence": text, column: answers[number % len(answers)]} for number, text in enumerate(TEXTS)]
    assert infer_task(read(records)) == task


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"content": '{"order": 7}'}, "answers in JSON"),
        ({"content": "It is on its way."}, "answers in free text"),
        ({"content": "", "tool_calls": [{"function": {"name": "find", "arguments": "{}"}}]}, "tool calls"),
    ],
)
def test_the_first_line_names_answers_that_bind_no_model(answer, words):
    rows = read([{"messages": [{"role": "user", "content": text}, {"role": "assistant"} | answer]} for text in TEXTS])
    assert summarise(rows, target_from_rows(rows)) == f"60 prompts with {words}."


def test_fasttext_lines_and_folders_of_documents_are_labelled(tmp_path):
    (tmp_path / "a.txt").write_text("__label__delivery Where is my kettle?\n__label__refund I want my money back.\n")
    assert seen(read(tmp_path / "a.txt")) == (["Where is my kettle?", "I want my money back."], ["delivery", "refund"])
    (tmp_path / "b.txt").write_text("__label__late Where?\n__label__late __label__lost Gone.\nThanks.\n")
    assert seen(read(tmp_path / "b.txt")) == (["Where?", "Gone.", "Thanks."], ['["late"]', '["late", "lost"]', "[]"])
    for name in ("bad/1.txt", "bad/2.txt", "good/1.txt"):
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_text("One.\n\nTwo.\n")
    assert seen(read(tmp_path / "docs", labels="auto")) == (["One.\n\nTwo."] * 3, ["bad", "bad", "good"])


def test_a_column_of_splits_is_chosen_from(tmp_path):
    path = table(tmp_path / "a.csv", [TEXTS, ["train"] * 40 + ["dev"] * 20, LABELS], ["Body", "data", "Queue"])
    assert seen(read(path)) == (TEXTS, LABELS)
    assert seen(read(path, split="validation")) == (TEXTS[40:], LABELS[40:])
    with pytest.raises(TiltyardError, match=r"no split named 'test'. Its column data holds dev, train"):
        read(path, split="test")


def test_names_are_kept_where_another_file_or_a_side_has_only_numbers(tmp_path):
    numbers = [number % 3 for number in range(60)]
    columns = [TEXTS, numbers, LABELS, numbers, [0] * 60]
    named = table(tmp_path / "a.csv", columns, ["text", "label", "label_name", "new", "old"])
    numbered = read(table(tmp_path / "b.csv", [TEXTS, numbers], ["text", "label"]))
    assert seen(with_names_from(numbered, read(named))) == (TEXTS, LABELS)
    with pytest.raises(TiltyardError, match="the labels here are numbers"):
        refuse_numbers_for_names(numbered, LABELS)
    result = tiltyard.duel("column:new", "column:old", named, tmp_path / "duel", metric="label")
    assert (result.challenger, result.king) == (1, pytest.approx(1 / 3))


def test_a_file_that_is_too_small_to_show_its_answers_is_read_as_the_training_rows_were(tmp_path):
    def second_file(answers, few):
        rows = read(table(tmp_path / "a.csv", [TEXTS, answers], ["Nachricht", "Thema"]))
        path = table(tmp_path / "b.csv", [TEXTS[: len(few)], few], ["Nachricht", "Thema"])
        return seen(read_rows(path, settings_to_match(InspectSettings(model="", data=""), rows), ReadReport()))[1]

    assert second_file(list(map("|".join, TAGS)), ["late|lost", ""]) == ['["late", "lost"]', "[]"]
    phrases = ["my card is late", "the fee is wrong", "cash was not paid"]
    assert second_file(phrases * 20, phrases) == phrases


def test_beside_two_logged_sides_a_column_whose_name_says_nothing_is_no_reference(tmp_path):
    path = table(tmp_path / "a.csv", [TEXTS, LABELS, LABELS[::-1], LABELS], ["sentence", "mine", "rules", "zeroshot"])
    result = tiltyard.duel("column:mine", "column:rules", path, tmp_path / "duel")
    assert (result.metric, result.verdict) == ("agreement", "inconclusive")


@pytest.mark.parametrize("spelt", [list, "|".join])
def test_a_duel_says_what_it_read_first_and_takes_tags_in_any_order(tmp_path, capsys, spelt):
    records = [
        {"text": text, "label": spelt(tags), "new": spelt(tags[::-1]), "old": spelt(["late"])}
        for text, tags in zip(TEXTS, TAGS, strict=True)
    ]
    assert tiltyard.duel("column:new", "column:old", records, tmp_path).challenger == 1
    assert capsys.readouterr().err.startswith("60 texts with 0 to 2 of 3 tags each; scored by ")


def test_inspect_shows_an_encoders_tokens_and_answers(tmp_path, cli):
    data = table(tmp_path / "a.csv", [TEXTS, TEXTS[::-1], LABELS], ["premise", "hypothesis", "label"])
    code, shown, notes = cli("inspect", "--model", tiny.save_encoder(tmp_path / "model"), "--data", data, "--show", 1)
    assert code == 0
    assert notes.startswith("60 pairs of texts with one of 3 labels each.")
    assert shown.count("[SEP]") == 2
    assert "[[late]]" in shown


@pytest.mark.parametrize(
    ("name", "options", "line"),
    [
        ("amcd/EN_valid.tsv", {}, "335 texts with one of 2 labels each."),
        ("banking77_gpt4/dev.csv", {}, "1,001 texts with one of 77 labels each."),
        ("hint3/curekart_train.csv", {}, "600 texts with one of 28 labels each."),
        ("nlupp/banking", {}, "2,071 texts with 0 to 6 of 48 tags each."),
        ("nusax/indonesian", {}, "500 texts with one of 3 labels each."),
        ("snips/validate.jsonl", {}, "700 texts with one of 7 labels each."),
        ("disfl_qa/dev.json", {"answer_column": "original"}, "1,000 prompts with answers in free text."),
    ],
)
def test_real_files_are_read_as_they_lie(shared, name, options, line):
    rows = read(shared / name, **options)
    assert summarise(rows, target_from_rows(rows)) == line


@pytest.mark.parametrize("name", ["emobank/emobank.csv.gz", "sick/jsick.tsv.gz", "disfl_qa/dev.json"])
def test_real_files_that_are_ambiguous_name_the_flag(shared, name):
    with pytest.raises(TiltyardError, match="with --answer-column"):
        read(shared / name, labels="auto")


@pytest.mark.parametrize("options", [{}, {"labels": "auto"}])
@pytest.mark.parametrize(
    ("name", "step", "word", "is_blank"),
    [
        ("score", 0.25, "NaN", True),
        ("score", 1, "N/A", True),
        ("price", 0.25, "null", True),
        ("label", 1, "nan", True),
        ("label", 1, "N/A", False),
        ("label", 0.25, "N/A", False),
    ],
)
def test_a_word_for_a_missing_number_reads_as_an_empty_cell(tmp_path, options, name, step, word, is_blank):
    def answers(missing):
        cells = [missing if number % 20 == 3 else number % 7 * step for number in range(60)]
        path = table(tmp_path / "a.csv", [TEXTS, cells], ["review", name])
        return [row.answer for row in read(path, **options)]

    assert answers(word) == [answer or ("" if is_blank else word) for answer in answers("")]
    assert answers("").count("") == 3


@pytest.mark.parametrize(
    ("cells", "message"),
    [([0.5, "NaN", "oops", *range(57)], "line 4: the column score holds 'oops'"), (["NaN"] * 60, "line 2: .* 'NaN'")],
)
def test_a_cell_that_spoils_a_column_of_scores_is_named(tmp_path, cells, message):
    with pytest.raises(TiltyardError, match=message):
        read(table(tmp_path / "a.csv", [TEXTS, cells], ["review", "score"]), labels="auto")
