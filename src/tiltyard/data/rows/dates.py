"""Find the column that says when each row was made, and read it however its dates are spelt.

A model will answer tomorrow's rows, which are more like the latest than like the rest. So where rows have dates, the
latest are held out.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise

from dateutil import parser

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.column_names import words_in
from tiltyard.data.rows.metadata import column_texts, is_off, look_like_labels, metadata_samples, require_column
from tiltyard.data.rows.row import Row

_CREATION_WORDS = {"created", "creation", "opened", "received", "sent", "submitted", "posted", "published", "logged"}
_DATE_WORDS = {"date", "datetime", "timestamp", "ts", "datum", "fecha", "tanggal", "дата", "日期", "日付"}
_TIME_WORDS = {"time", "at", "when", "updated", "modified", "epoch", "utc"}
# A column with just such a name may count days or years, as in 12 or "week 12".
_COUNTING_WORDS = {"date", "timestamp", "day", "week", "month", "quarter", "year", "period"}
# These dates are facts in a row, and not when it was made.
_OTHER_DATE_WORDS = {"birth", "birthday", "birthdate", "dob", "born", "due", "expiry", "expiration", "deadline"}
_SHARE_READABLE = 0.9
_SHARE_DATED = 0.5
_DIGITS_OF_A_SERIAL_DATE = 5

# Seconds since 1970, in the years 2001 to 2096. Logs also count in thousandths, millionths or billionths of those.
_EPOCH_SECONDS = (1e9, 4e9)
_COUNT = re.compile(r"(?:(?:day|week|month|quarter|year|period|[dwq]) ?)?(-?\d+(?:\.\d+)?)")
_YEAR_FIRST = re.compile(r"\d{4}\D")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([-/. ])(\d{1,2})\2(?:\d{4}|\d{2})\b")
_QUARTER = re.compile(r"q(?P<quarter>[1-4])\W*(?P<year>\d{4})|(?P<year_first>\d{4})\W*q(?P<quarter_last>[1-4])")
_EAST_ASIAN_DATE = re.compile(r"(\d{4}) ?[年년] ?(\d{1,2}) ?[月월] ?(?:(\d{1,2}) ?[日일])?")
# How each month's name begins in English, German, Dutch, French, Spanish, Portuguese and Italian, without accents.
_MONTHS = {
    "jan": "jan|ene|gen",
    "feb": "fe[bv]",
    "mar": "mar|maa|mrz|mrt",
    "apr": "a[pvb]r",
    "may": "ma[iyg]|mei",
    "jun": "jun|juin|giu",
    "jul": "jul|juil|lug",
    "aug": "aug|aou|ago",
    "sep": "se[pt]",
    "oct": "o[ckut]t",
    "nov": "nov",
    "dec": "de[cz]|dic",
}
# The parts that a date leaves out are taken from this, and not from today.
_DEFAULT_DATE = datetime(2000, 1, 1, tzinfo=UTC)


def time_column(rows: Sequence[Row], requested: str | None, logged_columns: Sequence[str] = ()) -> str | None:
    """Return the column that dates these rows: the one that --time names, or else a column of dates, if any."""
    if is_off(requested) or not rows:
        return None
    if requested:
        texts = require_column(rows, requested, "--time")
        if unreadable := _unreadable(texts, read_times(texts)):
            raise TiltyardError(
                f"{rows[unreadable[0]].where}: --time {requested} holds {texts[unreadable[0]][:40]!r}, which is "
                "neither a date nor a number. Write dates as 2024-03-31."
            )
        return requested

    samples = metadata_samples(rows, logged_columns)
    for column in sorted(samples, key=_rank):
        words = set(words_in(column))
        may_count = words <= _COUNTING_WORDS or not words.isdisjoint(_DATE_WORDS)
        is_named = may_count or not words.isdisjoint(_CREATION_WORDS | _TIME_WORDS)
        sample = samples[column]
        # `sent` may count messages, but a spreadsheet's dates are larger numbers than that.
        may_count = may_count or (bool(words & _CREATION_WORDS) and min(map(len, sample)) >= _DIGITS_OF_A_SERIAL_DATE)
        if words & _OTHER_DATE_WORDS or (not is_named and any(_COUNT.fullmatch(text) for text in sample)):
            continue
        if unreadable := _unreadable(sample, read_times(sample, may_count)):
            if words & _DATE_WORDS:
                example = sample[unreadable[0]][:40]
                say(f"Note: {column} holds {example!r}, which is not read as a date. Write dates as 2024-03-31.")
        elif _orders_rows(row_times(rows, column), rows):
            return column
    return None


def row_times(rows: Sequence[Row], column: str) -> list[float]:
    """Return a number for each row that rises with its date. A row with no date has minus infinity."""
    return read_times(column_texts(rows, column))


def read_times(texts: Sequence[str], may_count: bool = True) -> list[float]:
    """Return a number for each of a column's dates, or minus infinity for a text that is none.

    With `may_count`, any number is a time too. Whether 03/04 is in March or April is decided for the whole column.
    """
    texts = [unicodedata.normalize("NFKC", text).casefold().strip() for text in texts]
    day_first = _has_day_first(texts)
    times = {text: _read_time(text, day_first, may_count) for text in set(texts)}
    return [times[text] for text in texts]


def _rank(column: str) -> int:
    """Return 0 for the likeliest name of the date on which a row was made, and more for others."""
    words = set(words_in(column))
    if words & _CREATION_WORDS:
        return 0
    if words <= _DATE_WORDS | {"time"}:
        return 1
    return 2 if words & (_DATE_WORDS | _TIME_WORDS) else 3


def _unreadable(texts: Sequence[str], times: Sequence[float]) -> list[int]:
    """Return the positions of the filled cells that hold no date, or nothing if they are few."""
    positions = [index for index, text in enumerate(texts) if text and times[index] == -math.inf]
    return positions if len(positions) > (1 - _SHARE_READABLE) * sum(map(bool, texts)) else []


def _orders_rows(times: Sequence[float], rows: Sequence[Row]) -> bool:
    """Return whether most rows have dates, which differ, and which are not just when each label was collected."""
    dated = sorted((time, index) for index, time in enumerate(times) if time > -math.inf)
    if len(dated) < _SHARE_DATED * len(rows) or dated[0][0] == dated[-1][0]:
        return False
    answers = [row.answer for row in rows]
    changes = sum(answers[earlier] != answers[later] for (_, earlier), (_, later) in pairwise(dated))
    return not (look_like_labels(answers) and changes < len(set(answers)))


def _has_day_first(texts: Sequence[str]) -> bool:
    """Return whether dates such as 03/04/2024 start with the day. A number above 12 tells, or else the rows' order."""
    matches = [match for text in texts if (match := _DAY_AND_MONTH.search(text)) and not _YEAR_FIRST.match(text)]
    pairs = [(int(match[1]), int(match[3])) for match in matches]
    days_first = sum(first > 12 for first, _ in pairs)
    days_second = sum(second > 12 for _, second in pairs)
    if days_first or days_second:
        return days_first > days_second

    def reversals(dates: list[tuple[int, int]]) -> int:
        """Return how many steps go against the direction of most, which is none in a sorted file."""
        return min(sum(a < b for a, b in pairwise(dates)), sum(a > b for a, b in pairwise(dates)))

    reversals_day_first = reversals([(second, first) for first, second in pairs])
    if reversals_day_first != reversals(pairs):
        return reversals_day_first < reversals(pairs)
    return any(match[2] == "." for match in matches)


def _read_time(text: str, day_first: bool, may_count: bool) -> float:
    if not text:
        return -math.inf
    if count := _COUNT.fullmatch(text):
        number = float(count[1])
        for unit in (1, 1e3, 1e6, 1e9):
            if _EPOCH_SECONDS[0] <= number / unit < _EPOCH_SECONDS[1]:
                return number / unit
        return number if may_count else -math.inf  # 20240331 and a spreadsheet's 45382 rise with the date as they are.
    with suppress(ValueError, OverflowError):
        moment = _read_date(text, day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return -math.inf


def _read_date(text: str, day_first: bool) -> datetime:
    """Return the date that a text in lower case spells. Raises ValueError if it is none."""
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    if match := _QUARTER.fullmatch(text):
        quarter = int(match["quarter"] or match["quarter_last"])
        return datetime(int(match["year"] or match["year_first"]), 3 * quarter - 2, 1, tzinfo=UTC)

    text = _EAST_ASIAN_DATE.sub(lambda match: f"{match[1]}-{match[2]}-{match[3] or 1} ", text)
    text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    text = re.sub(r"\(.*\)|\bde\b|(?<=1)er\b", " ", text)  # A zone's long name, "3 de marzo" and "1er mars".
    text = re.sub(r"(?<=\d{4}):(?=\d\d:)", " ", text)  # A web server's 31/mar/2024:09:30:00.
    names_month = False
    for month, beginnings in _MONTHS.items():
        text, count = re.subn(rf"(?<![a-z])(?:{beginnings})[a-z]*\.?", month, text)
        names_month = names_month or count > 0
    is_year_first = bool(_YEAR_FIRST.match(text))
    if not (is_year_first or _DAY_AND_MONTH.search(text) or re.search(r"\d\D\d{4}", text) or names_month):
        raise ValueError("a time of day is no date")
    if not re.search(r"\d", text):
        raise ValueError("a month alone is no date")
    # A zone that is named by letters alone counts as UTC, which moves a row by hours at most.
    return parser.parse(
        text.upper(),
        default=_DEFAULT_DATE,
        dayfirst=day_first and not is_year_first,
        tzinfos=lambda _, offset: offset or 0,
    )
