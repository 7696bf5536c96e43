"""From prompts to rows that a student can learn: which are held out, which are asked, and which answers are kept."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tiltyard.contestants.calls import as_message
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.files.sources import for_eval
from tiltyard.data.rows.dedup import near_duplicate_keys
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.holdout import holdout_size, set_aside
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.request_logs import request_in
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings, Source
from tiltyard.environments.episodes import Episode
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher import Question, Teacher, TeacherPlan
from tiltyard.scoring.reading import final_answer
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.target import FREE_TEXT, Target


def read_prompts(settings: DistillSettings, dropped: ReadReport) -> tuple[list[Row], list[Row]]:
    """(the rows of --data, those of --eval-data)."""

    def read(source: Source, own: ReadSettings) -> Iterator[Row]:
        rows = read_rows(source, own, dropped, by_line=True, accepts_images=any_accepts_images(settings.model))
        bad_answers = BadAnswers(rows)
        for row in rows:
            # What a server once answered is no reference, and neither is an answer that was marked bad.
            if not row.turns or request_in(row.fields) or bad_answers.column(row):
                row = replace(row, messages=row.question, text=None, start=len(row.question), rejected=None)
            if settings.reads_tasks or any(
                message["content"].strip() for message in row.prompt if message["role"] != "system"
            ):
                yield row
            else:
                dropped.add("with no prompt", row.where)

    given = [] if settings.eval_data is None else list(read(settings.eval_data, for_eval(settings)))
    return list(read(settings.data, settings)), given


def questions_of(row: Row, settings: DistillSettings, scorer: Scorer) -> list[Question]:
    """What the teacher is asked about a row that the student trains on."""
    if settings.loss == "reverse-kl" or (settings.loss == "forward-kl" and row.turns):
        return []
    chooses = settings.samples > 1 and row.turns and scorer.usable(row)
    return [(row, sample + 1) for sample in range(settings.samples)] if chooses else [(row, 0)]


def divide(
    rows: list[Row], given: list[Row], settings: DistillSettings, scorer: Scorer, dropped: ReadReport
) -> tuple[list[Row], list[Row]]:
    """(to train on, held out), within --max-calls. Rows with references are held out first, for a verdict."""
    room, asked, kept = ((not settings.plays and settings.max_calls) or 2**62) - len(given), set[str](), set[int]()
    for row in sorted(rows, key=lambda row: digest(settings.seed, row.prompt_key)):
        key, cost = digest(row.prompt, row.tools), max(1, len(questions_of(row, settings, scorer)))
        if key in asked or cost <= room:
            room -= cost * (key not in asked)
            asked.add(key)
            kept.add(id(row))
        else:
            dropped.add("beyond --max-calls", row.where)
    if not (rows := [row for row in rows if id(row) in kept]):
        raise TiltyardError(f"No prompts are left to train on. Dropped: {'; '.join(dropped.lines())}.")
    if given:
        return rows, given
    size, referenced = holdout_size(settings.holdout, len(rows)), [row for row in rows if row.turns]
    few = 0 < len(referenced) <= size < len(rows)
    held = (
        referenced if few else set_aside(referenced or rows, size, settings.seed, "alike", settings.system is None)[1]
    )
    # A prompt without a reference may repeat one that has it.
    seen, aside = {next(near_duplicate_keys(row, settings.system is None)) for row in held}, set(map(id, held))
    train = []
    for row in (row for row in rows if id(row) not in aside):
        if next(near_duplicate_keys(row, settings.system is None)) in seen:
            dropped.add("that repeat a held-out prompt", row.where)
        else:
            train.append(row)
    return train, held


class TeacherData:
    """Single answers, all of which can be asked for at once."""

    def __init__(self, teacher: Teacher, target: Target | None, scorer: Scorer, settings: DistillSettings) -> None:
        self.teacher = teacher
        self.target = target or FREE_TEXT
        self.scorer = scorer
        self.settings = settings

    def plan(self, train: Sequence[Row], duelled: Sequence[Row]) -> TeacherPlan:
        return self.teacher.plan(self._questions(train, duelled), self.settings.teacher_price)

    def lessons(self, train: Sequence[Row], duelled: Sequence[Row], dropped: ReadReport) -> list[Row]:
        self.teacher.ask(self._questions(train, duelled))
        asked = ((row, questions_of(row, self.settings, self.scorer)) for row in train)
        return list(filter(None, (self.taught(row, own, dropped) if own else row for row, own in asked)))

    def taught(self, row: Row, questions: Sequence[Question], dropped: ReadReport) -> Row | None:
        """The row with the teacher's best usable answer in place of its own."""
        usable, fault = list[tuple[Answer, Row]](), ""
        for said in map(self.teacher.said, questions):
            text = final_answer(said.whole).strip() if self.target.classifies else said.whole
            made = replace(
                row, messages=[*row.prompt, as_message(text, row.tools)], start=len(row.prompt), rejected=None
            )
            if not (fault := _fault(said)):
                fitting = list(self.target.normalised_rows([made], ReadReport()))
                usable += [(said, one) for one in fitting]
                fault = self.target.violation
        if not usable:
            dropped.add(f"where the teacher's answer {fault}", row.where)
            return None
        if len(questions) == 1:
            return usable[0][1]
        assert self.scorer.score
        scores = self.scorer.score([Episode(0, row, [said], messages=made.messages[-1:]) for said, made in usable])
        return usable[max(range(len(usable)), key=lambda at: (scores[at] is not None, scores[at] or 0))][1]

    def _questions(self, train: Sequence[Row], duelled: Sequence[Row]) -> list[Question]:
        own = (one for row in train for one in questions_of(row, self.settings, self.scorer))
        return [*((row, 0) for row in duelled), *own]


def _fault(said: Answer) -> str:
    faults = {
        "never came": said.failure,
        "was refused": said.refused,
        "had no room after the prompt": said.text is None,
        "was cut short": said.cut_short,
        "was empty": not said.whole.strip(),
    }
    return next((name for name, found in faults.items() if found), "")
