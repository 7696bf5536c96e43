"""The closing duel, which ends a training run: the trained model against the king, on the held-out rows."""

from collections.abc import Sequence

from tiltyard.arena.default_king import encoder_example_count, name_list_king, needs_name_list, with_worked_examples
from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import ClosingSettings
from tiltyard.arena.sides import DuelSetup, DuelSide
from tiltyard.arena.text import choose_task
from tiltyard.arena.verdict import NothingScored
from tiltyard.contestants.encoder import usable_head
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.images.attachments import fields_with_full_paths
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.row import Row
from tiltyard.methods.head_options import operating_point, report_operating_point
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import ModelRef
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.settings import HeadSettings
from tiltyard.targets.spans import Spans
from tiltyard.targets.target import Target
from tiltyard.training.job import seed_folder
from tiltyard.training.run import Run


class ClosingDuel:
    """The duel of a training run. It is made before the first step, and called once the model is saved.

    Making it checks all that it needs, so that a bad --king fails before any time is spent. `start` is the model that
    training starts from, and is the king by default. The `trained` rows may serve as worked examples. The default king
    gets some if training `imitates` their answers. RL's are bare results, and would make it skip its working.
    """

    def __init__(
        self,
        start: ModelRef,
        trained: Sequence[Row],
        held_out: list[Row],
        scorer: Scorer,
        settings: ClosingSettings,
        tools: bool,
        target: Target | None = None,
        imitates: bool = True,
    ) -> None:
        self.start = start
        self.settings = settings
        if scorer.name != "feedback":  # Only that metric has a use for the answers that are marked bad.
            bad_answers = BadAnswers(held_out)
            held_out = [row for row in held_out if not bad_answers.column(row)]
        self.held_out = held_out
        if not held_out:
            if settings.king or settings.seeds > 1:
                raise TiltyardError("--king and --seeds are for the closing duel, which needs rows. Give --holdout.")
            return

        self.setup = DuelSetup(held_out, scorer, settings, tools, target, shot_rows=trained)
        if not settings.king and isinstance(target, Spans) and needs_name_list(start, self.setup, target):
            self.setup.shots("challenger")
            self.king = name_list_king(self.setup, trained)
            return
        if not settings.king and is_encoder(start) and not usable_head(start, target, settings.trust_remote_code):
            self.setup.settings = settings.changed(king_shots=encoder_example_count(self.setup))
        # The challenger cannot be opened before it is trained, but too few worked examples for it can fail now.
        self.setup.shots("challenger")
        self.king = self._open_king()
        if imitates and not settings.king:
            self.king = with_worked_examples(self.king, self.setup, trained)

    def _open_king(self) -> DuelSide:
        """Return the king. --chat-template says how to train, so the king keeps its own unless that refuses a row."""
        name = self.settings.king or self.start
        king = self.setup.open_side("king", name)
        if self.settings.max_seq_len and king.contestant.kind == "encoder":  # The limit is the challenger's alone.
            return self.setup.open_side("king", name, max_seq_len=None)
        if not (self.settings.chat_template and isinstance(king.contestant, LocalModel)):
            return king
        try:
            native_king = self.setup.open_side("king", name, chat_template=None)
            assert isinstance(native_king.contestant, LocalModel)
            for row in self.held_out:
                native_king.contestant.renderer.prompt(row.prompt, row.tools)
        except TiltyardError:
            return king
        return native_king

    def __call__(self, run: Run, tries: int | None = None) -> DuelResult | None:
        """Play the duel in the run's folder, and return its result, or None if there is no verdict.

        Both sides are loaded from disk, so the verdict is about the very files that the user gets. `tries` is
        as in `run_duel`.
        """
        if not self.held_out:
            say("No rows were held out, so there is no verdict. `tiltyard duel` gives one on other data.")
            return None
        write_text(run.path / "holdout.jsonl", json_lines(map(fields_with_full_paths, self.held_out)))

        is_adapter = (run.path / "adapter_config.json").exists()
        base = self.start.weights if is_adapter else None
        challengers = []
        for seed_index in range(self.settings.seeds):
            folder = seed_folder(run.path, seed_index).resolve()
            challengers.append(self.setup.open_side("challenger", ModelRef(str(folder), folder, base)))
        try:
            task = choose_task(self.setup, challengers, self.king, king_is_start=not self.settings.king)
            result = task.run(run.path / "duel", refresh=True, tries=tries)
        except NothingScored as error:
            warn(f"the model is saved, but there is no verdict. {error}")
            return None
        target = self.setup.target
        if isinstance(self.settings, HeadSettings) and target and (point := operating_point(target, self.settings)):
            report_operating_point(run, point)
        return result
