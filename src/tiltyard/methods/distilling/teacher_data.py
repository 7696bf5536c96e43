"""From prompts to rows that a student can learn: which are held out, which are asked, and which answers are kept.

A prompt may come with a reference answer. The student does not learn that answer, unless the loss is the forward KL.
A reference serves to choose among the teacher's samples, and to judge both models in the closing duel.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tiltyard.contestants.calls import as_message
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.logged_answers import logged_completion
from tiltyard.contestants.resolve import any_accepts_images, kind_of
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.files.sources import for_eval
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.groups import group_ids
from tiltyard.data.rows.holdout import Split, duel_rows, set_aside, unit_keys
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.request_logs import has_logged_answer, request_in
from tiltyard.data.rows.row import Row, without_answer
from tiltyard.data.settings import ReadSettings, Source, SplitSettings
from tiltyard.environments.episodes import Episode
from tiltyard.methods.distilling.settings import LOGGED_TEACHER, DistillSettings
from tiltyard.methods.distilling.teacher import BEYOND_MAX_CALLS, Question, Teacher, TeacherPlan
from tiltyard.methods.holdout_plan import DuelQuestion, answers_cheaply, plan_split, say_if_too_few
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import locate
from tiltyard.scoring.reading import final_answer
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.settings import is_word
from tiltyard.targets.target import FREE_TEXT, Target


def read_prompts(settings: DistillSettings, dropped: ReadReport) -> tuple[list[Row], list[Row]]:
    """Return the rows of --data, and those of --eval-data. A row keeps its answer only if that is a reference."""

    def read(source: Source, reading: ReadSettings) -> Iterator[Row]:
        rows = read_rows(source, reading, dropped, by_line=True, accepts_images=any_accepts_images(settings.model))
        bad_answers = BadAnswers(rows)
        for row in rows:
            # What a server once answered is no reference, and neither is an answer that was marked bad.
            is_logged = has_logged_answer(row)
            is_bad = bad_answers.column(row)
            if not row.has_answer or is_logged or is_bad:
                row = without_answer(row)
            if is_logged and is_bad:
                dropped.add("whose logged answer is marked bad", row.where)
            elif not (settings.reads_tasks or _has_prompt(row)):
                dropped.add("with no prompt", row.where)
            elif settings.teacher == LOGGED_TEACHER and _lacks_logged_answer(row, settings):
                dropped.add("that the logged teacher did not answer", row.where)
            else:
                yield row

    eval_rows = [] if settings.eval_data is None else list(read(settings.eval_data, for_eval(settings)))
    return list(read(settings.data, settings)), eval_rows


def answer_in_log(row: Row, settings: DistillSettings) -> Answer | None:
    """Return the teacher's answer to a row of a request log, if the log holds one to this very question."""
    teacher = str(settings.teacher)
    is_endpoint = kind_of(teacher) == "endpoint"
    if not (is_endpoint or teacher == LOGGED_TEACHER) or settings.teacher_system or settings.teacher_shots:
        return None
    as_label = settings.labels is not None and not is_word(settings.labels, "none")
    completion = logged_completion(row.fields, as_label, model=teacher.partition("#")[2] if is_endpoint else None)
    return Answer(0, completion.text, tokens=completion.tokens) if completion else None


def split_prompts(
    rows: list[Row],
    eval_rows: list[Row],
    reviewed: list[Row],
    settings: DistillSettings,
    scorer: Scorer,
    target: Target | None,
    dropped: ReadReport,
) -> tuple[list[Row], list[Row], Split]:
    """Return the rows to train on and those held out, which together stay within --max-calls, and how they were split.

    Rows with references are held out first, since a verdict needs them. The `reviewed` rows will be trained on too, so
    no row of their groups is held out.
    """
    rows = _within_max_calls(rows, len(eval_rows), settings, scorer, dropped)
    if not rows:
        raise TiltyardError(f"No prompts are left to train on. Dropped: {'; '.join(dropped.lines())}.")

    # The teacher answers a row on whichever side it falls, so holding it out adds nothing to the teacher's cost.
    is_cheap = is_encoder(locate(settings.model)) and answers_cheaply(settings.king)
    question = DuelQuestion.of(scorer, settings.tolerance, target, rows, is_cheap)
    split = plan_split(
        rows,
        0 if eval_rows else settings.holdout,
        settings.only(SplitSettings),
        question,
        run_folder=None if settings.overwrite else settings.out,
        logged_columns=settings.logged_columns(),
    )
    if eval_rows:
        train = rows
        held_out = _outside_groups_of(reviewed, eval_rows, split, dropped)
    else:
        train, held_out = _hold_out_references(rows, reviewed, split, settings, dropped)
    if any(row.has_answer for row in held_out):
        say_if_too_few(held_out, train, split, question)
    return train, held_out, split


def _outside_groups_of(reviewed: list[Row], rows: list[Row], split: Split, dropped: ReadReport) -> list[Row]:
    """Return the rows that share no group with a reviewed row, and count the others in `dropped`."""
    if not (reviewed and split.group):
        return rows
    reviewed_groups = set(group_ids(reviewed, split.group)) - {""}
    kept = []
    for row, group in zip(rows, group_ids(rows, split.group), strict=True):
        if group in reviewed_groups:
            dropped.add(f"from the duel, since their {split.group} has a reviewed row in training", row.where)
        else:
            kept.append(row)
    return kept


def _hold_out_references(
    rows: list[Row], reviewed: list[Row], split: Split, settings: DistillSettings, dropped: ReadReport
) -> tuple[list[Row], list[Row]]:
    include_system = settings.system is None
    with_reference = [row for row in rows if row.has_answer]
    if 0 < len(with_reference) <= split.size < len(rows):
        held_out = _outside_groups_of(reviewed, with_reference, split, ReadReport(quiet=True))
    else:
        split = replace(split, always_trained=frozenset(row.prompt_key for row in reviewed))
        candidates = [*(with_reference or rows), *reviewed]
        _, held_out = set_aside(candidates, split.size, settings.seed, split, include_system)

    # A row without a reference may have the prompt or the group of one that has it.
    keys = unit_keys(rows, split, include_system)
    held_out_ids = {id(row) for row in held_out}
    held_out_keys = {key for row, key in zip(rows, keys, strict=True) if id(row) in held_out_ids}
    reason = f"of a held-out {split.group}" if split.group else "that repeat a held-out prompt"
    train = []
    for row, key in zip(rows, keys, strict=True):
        if key not in held_out_keys:
            train.append(row)
        elif id(row) not in held_out_ids:
            dropped.add(reason, row.where)
    if split.group:
        held_out = duel_rows(held_out, train, split, include_system, dropped)
    return train, held_out


class TeacherData:
    """Training rows from a teacher's single answers, all of which can be asked for at once.

    `WarmStart` does the same for episodes, and has the same `plan` and `training_rows`.
    """

    def __init__(self, teacher: Teacher, target: Target | None, scorer: Scorer, settings: DistillSettings) -> None:
        self.teacher = teacher
        self.target = target or FREE_TEXT
        self.scorer = scorer
        self.settings = settings

    def plan(self, train: Sequence[Row], duel_rows: Sequence[Row]) -> TeacherPlan:
        """Return the calls that `training_rows` would make."""
        return self.teacher.plan(self._all_questions(train, duel_rows), self.settings.teacher_price)

    def training_rows(self, train: Sequence[Row], duel_rows: Sequence[Row], dropped: ReadReport) -> list[Row]:
        """Return the `train` rows with the teacher's answers. It answers the `duel_rows` now too, for later."""
        self.teacher.ask(self._all_questions(train, duel_rows))
        rows = []
        for row in train:
            questions = _questions_about(row, self.settings, self.scorer)
            answered = self._with_best_answer(row, questions, dropped) if questions else row
            if answered is not None:
                rows.append(answered)
        return rows

    def with_teacher_references(self, rows: Sequence[Row], dropped: ReadReport) -> list[Row]:
        """Return held-out rows with the teacher's answers as their references, to measure agreement on."""
        answered = [self._with_best_answer(row, [Question(row)], dropped) for row in rows]
        return [row for row in answered if row is not None]

    def usable_answers(self, rows: Sequence[Row]) -> tuple[list[Row], list[Answer]]:
        """Return the held-out rows that the teacher answered, and its answers as it gave them, even new labels."""
        answers = [self.teacher.logged_answer(Question(row)) for row in rows]
        kept = [index for index, answer in enumerate(answers) if not _fault(answer)]
        return [rows[index] for index in kept], [answers[index] for index in kept]

    def _all_questions(self, train: Sequence[Row], duel_rows: Sequence[Row]) -> list[Question]:
        questions = [Question(row) for row in duel_rows]
        for row in train:
            questions += _questions_about(row, self.settings, self.scorer)
        return questions

    def _with_best_answer(self, row: Row, questions: Sequence[Question], dropped: ReadReport) -> Row | None:
        """Return the row with the teacher's best usable answer in place of its own, or None if there is none."""
        candidates: list[tuple[Answer, Row]] = []
        fault = ""
        for question in questions:
            answer = self.teacher.logged_answer(question)
            fault = _fault(answer)
            if fault:
                continue
            text = final_answer(answer.full_text).strip() if self.target.classifies else answer.full_text
            messages = [*row.prompt, as_message(text, row.tools)]
            answered = replace(row, messages=messages, start=len(row.prompt), rejected=None)
            normalised = next(self.target.normalised_rows([answered], ReadReport()), None)
            if normalised is None:
                fault = self.target.violation
            else:
                candidates.append((answer, normalised))
        if not candidates:
            dropped.add(f"where the teacher's answer {fault}", row.where)
            return None
        best = 0 if len(questions) == 1 else self._highest_scoring(row, candidates)
        return candidates[best][1]

    def _highest_scoring(self, row: Row, candidates: Sequence[tuple[Answer, Row]]) -> int:
        """Return the index of the candidate that scores best against the row's reference. No score is the worst."""
        assert self.scorer.score
        episodes = [Episode(0, row, [answer], messages=answered.messages[-1:]) for answer, answered in candidates]
        scores = self.scorer.score(episodes)
        sign = -1 if self.scorer.lower_is_better else 1
        return max(range(len(candidates)), key=lambda index: (scores[index] is not None, sign * (scores[index] or 0)))


def _lacks_logged_answer(row: Row, settings: DistillSettings) -> bool:
    """Return whether a logged call has no answer of the teacher. Any other row needs a --teacher to be named."""
    if request_in(row.fields):
        return logged_completion(row.fields, as_label=False) is None
    if "teacher" not in settings.model_fields_set:
        raise TiltyardError(f"{row.where} is no logged request, so it holds no teacher's answer. Name a --teacher.")
    return False


def _has_prompt(row: Row) -> bool:
    return any(message["content"].strip() for message in row.prompt if message["role"] != "system")


def _within_max_calls(
    rows: list[Row], eval_calls: int, settings: DistillSettings, scorer: Scorer, dropped: ReadReport
) -> list[Row]:
    """Return the rows that --max-calls can pay for, in their own order. A repeated prompt is paid for once.

    They are chosen by a hash of the prompt, so a higher limit keeps the answers that a lower one bought.
    """
    calls_left = math.inf
    # An episode's calls are not known beforehand, so there the teacher itself keeps to the limit.
    if settings.max_calls and not settings.has_environment:
        calls_left = settings.max_calls - eval_calls
    paid_prompts: set[str] = set()
    kept_ids: set[int] = set()
    for row in sorted(rows, key=lambda row: digest(settings.seed, row.prompt_key)):
        prompt = digest(row.prompt, row.tools)
        if prompt not in paid_prompts:
            calls = 0 if answer_in_log(row, settings) else max(1, len(_questions_about(row, settings, scorer)))
            if calls > calls_left:
                dropped.add(BEYOND_MAX_CALLS, row.where)
                continue
            calls_left -= calls
            paid_prompts.add(prompt)
        kept_ids.add(id(row))
    return [row for row in rows if id(row) in kept_ids]


def _questions_about(row: Row, settings: DistillSettings, scorer: Scorer) -> list[Question]:
    """Return what the teacher is asked about a row that the student trains on."""
    # The reverse KL is taken on the student's answers, and the forward KL on the row's own if it has one.
    if settings.loss == "reverse-kl" or (settings.loss == "forward-kl" and row.has_answer):
        return []
    # Several samples are of use only if a reference can choose among them.
    if settings.samples > 1 and row.has_answer and scorer.usable(row):
        return [Question(row, sample) for sample in range(1, settings.samples + 1)]
    return [Question(row)]


def _fault(answer: Answer) -> str:
    """Return words that complete "the answer ..." for one that cannot be learnt, or else an empty text."""
    if answer.failure:
        return "never came"
    if answer.refused:
        return "was refused"
    if answer.text is None:
        return "had no room after the prompt"
    if answer.cut_short:
        return "was cut short"
    if not answer.full_text.strip():
        return "was empty"
    return ""
