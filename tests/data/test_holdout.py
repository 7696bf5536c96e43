"""The holdout and a duel's items respect how rows depend on each other."""

import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta

import pytest

from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.prompts import normalise_as_released
from tiltyard.core.storage import write_text
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.dates import read_times, time_column
from tiltyard.data.rows.dedup import near_duplicate_keys, normalise, trained_keys, was_trained
from tiltyard.data.rows.groups import group_column
from tiltyard.data.rows.holdout import Split, duel_rows, fold_numbers, set_aside, unit_keys
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.models.lineage import Lineage


def read(records):
    return read_rows(records, ReadSettings(), ReadReport(quiet=True))


def tickets(count=120, labels="abcdef", **columns):
    def record(index):
        cells = {name: cell(index) for name, cell in columns.items()}
        return {"prompt": f"ticket {index}", "answer": labels[index % len(labels)]} | cells

    return read([record(index) for index in range(count)])


def cells(rows, column):
    return {row.fields[column] for row in rows}


@pytest.mark.parametrize("name", ["Customer ID", "userid", "user", "id_client", "filename", "user.id", "shopId"])
def test_a_repeated_id_is_found_by_its_name(name):
    assert group_column(tickets(**{name: lambda index: index // 10}), None) == name


@pytest.mark.parametrize(
    "columns",
    [
        {"user_id": lambda index: index},
        {"user_id": lambda index: index if index % 2 else "unknown"},
        {"faq_id": lambda index: index % 6},  # The label's twin.
        {"tenant_id": lambda index: index // 40},
        {"customer_tier": lambda index: index // 10},
        {"model_id": lambda index: index // 10},
        {"user_id": lambda index: index // 10, "prompt": lambda index: f"survey question {index % 10}"},
    ],
)
def test_a_column_that_makes_no_groups_is_passed_over(columns):
    assert group_column(tickets(**columns), None) is None


def test_the_widest_source_groups_the_rows_unless_the_user_names_another():
    rows = tickets(chat_id=lambda i: i // 2, metadata=lambda i: {"user": i // 10}, shop_id=lambda i: i // 20)
    assert [group_column(rows, named) for named in (None, "Shop ID", "none")] == ["metadata.user", "Shop ID", None]
    with pytest.raises(TiltyardError, match=r"--group: no row has a value in 'shop_di'.*shop_id"):
        group_column(rows, "shop_di")


def test_a_group_stays_on_one_side_and_in_one_fold_though_all_share_a_prompt():
    rows = tickets(
        user=lambda i: float(i // 10) if i % 2 else i // 10, prompt=lambda i: f"t {i}" if i % 10 else "Thanks"
    )
    split = Split(group="user")
    train, held = set_aside(rows, 30, 0, split)
    assert (len(held), cells(train, "user") & cells(held, "user")) == (30, set())
    dropped = ReadReport()
    assert "Thanks" not in cells(duel_rows(held, train, split, True, dropped), "prompt")
    assert dropped.counts.total() == 3
    folds = fold_numbers(unit_keys(rows, split, True), 4, seed=0)
    assert sorted(Counter(folds).values()) == [30] * 4
    assert len({(row.fields["user"], fold) for row, fold in zip(rows, folds, strict=True)}) == 12
    assert len(set_aside(rows, 4, 0, split)[1]) == 10


MOMENTS = [datetime(2023, 11, 2, 9, 30, tzinfo=UTC) + timedelta(days=9 * step, hours=step) for step in range(12)]
FORMATS = """%Y-%m-%d|%Y-%m-%dT%H:%M:%SZ|%Y/%m/%d %H:%M|%d/%m/%Y|%m/%d/%Y %I:%M %p|%d.%m.%y|%b %d, %Y|%d-%b-%y|%Y%m%d
|%A, %d %B %Y|%a %b %d %H:%M:%S +0000 %Y|%a, %d %b %Y %H:%M:%S PST|%d/%b/%Y:%H:%M:%S +0100
|%Y年%m月%d日|%s|%s000|%G-W%V"""
SPELLINGS = [[moment.strftime(form.strip()) for moment in MOMENTS] for form in FORMATS.split("|")] + [
    [moment.date() for moment in MOMENTS],
    [45232 + 9 * step for step in range(12)],
    ["day 9", "day 10", "day 100"],
    ["Q4 2023", "2024 Q1", "2024-Q2"],
    ["Dec 2023", "January 2024", "2024-02", "03/2024"],
    ["3. Dezember 2023", "1er févr. 2024", "2 de marzo de 2024", "1 mei 2024"],
]


@pytest.mark.parametrize("dates", SPELLINGS, ids=lambda dates: str(dates[0]))
def test_the_latest_rows_are_held_out_however_dates_are_spelt(dates):
    order = random.Random(0).sample(range(len(dates) * 5), len(dates) * 5)
    rows = tickets(len(order), Date=lambda index: dates[order[index] // 5])
    assert time_column(rows, None) == "Date"
    assert cells(set_aside(rows, 5, 0, Split(time="Date"))[1], "Date") == {dates[-1]}
    times = read_times([str(one) for one in dates])
    assert times == sorted(set(times))


def test_the_order_of_a_file_tells_day_from_month_where_no_number_does():
    days = [date(2024, month, day) for month in (1, 2, 3) for day in (2, 7, 11)]
    expected = read_times([day.isoformat() for day in days])
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        assert read_times([day.strftime(form) for day in days]) == expected


def test_only_the_date_on_which_a_row_was_made_orders_the_rows():
    def day(index):
        return str(date(2024, 1, 1) + timedelta(days=index))

    others = {"birth_date": day, "response_time": lambda i: i / 7, "time": lambda i: f"10:{i % 60:02}"}
    assert time_column(tickets(**others, version=lambda i: f"1.{i % 9}.{10 + i % 5}", size=int), None) is None
    assert time_column(tickets(**others, closed=day, created_at=day), None) == "created_at"
    assert time_column(tickets(sent=int, created_at=lambda index: 45231 + index), None) == "created_at"
    assert time_column(tickets(zeitpunkt=day), None) == "zeitpunkt"
    assert time_column(tickets(date=lambda index: day(index % 6)), None) is None  # Each label was collected in a day.
    assert time_column(tickets(date=day, answer=day), None) is None
    with pytest.raises(TiltyardError, match=r"row 1: --time answer holds 'a'"):
        time_column(tickets(), "answer")


def test_with_groups_and_dates_the_duel_has_recent_rows_of_new_customers():
    rows = tickets(1000, user=lambda index: index % 50, day=int)
    split = Split(group="user", time="day")
    train, held = set_aside(rows, 200, 0, split)
    fit = duel_rows(held, train, split, True, ReadReport())
    assert (len(cells(fit, "user") - cells(train, "user")), min(cells(fit, "day")) >= 750) == (10, True)


@pytest.mark.parametrize("time", [None, "day"])
def test_no_label_is_lost_from_training(time):
    labels = ["common"] * 80 + ["rare"] * 10 + [f"only {number}" for number in range(10)]
    split = Split(time=time, labels_of=lambda row: [row.answer])
    for seed in range(5):
        train, held = set_aside(tickets(100, labels, day=int), 20, seed, split)
        assert (cells(train, "answer"), len(held)) == (set(labels), 20)
        assert sum(row.answer == "rare" for row in held) in ((5,) if time else (2, 3, 4))


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def test_conversations_that_open_with_a_greeting_are_told_apart_by_what_follows():
    turns = [("Hi", "Hello", "I need help", "Yes?", f"About {n}", "a", "Thanks", "Bye") for n in range(50)]
    rows = read([chat(*conversation[:length]) for conversation in turns for length in (2, 4, 6, 8)])
    train, held = set_aside(rows, 20, 0, Split())
    keys = set().union(*map(trained_keys, train))
    assert (len(held), sum(was_trained(row, keys, True) for row in held)) == (20, 0)


def test_attempts_at_one_task_stay_together():
    tasks = [f"Repair the function that parses the dates in file number {number}." for number in range(10)]
    rows = read([chat(task, "ls", f"output {attempt}", "done") for task in tasks for attempt in range(16)])
    assert len({row.messages[0]["content"] for row in set_aside(rows, 32, 0, Split())[1]}) == 2


def test_prompts_that_ask_different_things_are_not_near_duplicates():
    different = ["Thanks 😀", "Thanks 😡", "Is C# fast?", "Is C fast?", "if a != b", "if a = b", "ok :)", "ok :("]
    different += ["x-y", "x*y", "x/y", "!done", "done", "a && b", "a b", "(2+3)*4", "2+3*4", "50%", "50", "i--", "i"]
    different += ["x -= 1", "x = 1", "x *= 1", "grade A-", "grade A", "2**3", "2*3"]
    assert len(set(map(normalise, different))) == len(different)
    same = ["Top-up failed!", "top up failed", "**Top up** (failed)...", "“Top up” - failed?", "- top up: failed"]
    assert len(set(map(normalise, same))) == 1


def test_a_released_model_still_knows_the_prompts_that_it_was_trained_on(tmp_path):
    (row,) = tickets(1, prompt=lambda _: "Thanks 😀")
    key = next(near_duplicate_keys(row, normalise=normalise_as_released))
    write_text(
        tmp_path / "lineage.json", f'{{"format_version": 1, "prompts": "{key}", "replaced": {{}}, "source": ""}}'
    )
    assert was_trained(row, Lineage.read(tmp_path).prompts, True)
    assert not was_trained(row, {key}, True)
