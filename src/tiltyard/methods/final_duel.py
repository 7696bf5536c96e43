"""The duel that ends a training run. All that it needs is checked before the first step."""

from collections.abc import Sequence
from contextlib import suppress

from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import ClosingSettings
from tiltyard.arena.sides import DuelSetup
from tiltyard.arena.text import TextTask
from tiltyard.arena.verdict import NothingScored
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.images.attachments import portable
from tiltyard.data.rows.row import Row
from tiltyard.models.encoder import head_labels, is_encoder
from tiltyard.models.locate import ModelRef
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.target import Target
from tiltyard.training.job import seed_folder
from tiltyard.training.run import Run

# An encoder with no head can answer only from examples. These many take seconds to read.
_NEAREST_OF = 2000


class ClosingDuel:
    def __init__(
        self,
        start: ModelRef,
        trained: Sequence[Row],
        held_out: list[Row],
        scorer: Scorer,
        settings: ClosingSettings,
        tools: bool,
        target: Target | None = None,
    ) -> None:
        self.start, self.settings, self.rows = start, settings, held_out
        if not held_out:
            if settings.king or settings.seeds > 1:
                raise TiltyardError("--king and --seeds are for the closing duel, which needs rows. Give --holdout.")
            return
        self.table = DuelSetup(held_out, scorer, settings, tools, target, trained)
        if not settings.king and is_encoder(start) and not head_labels(start, settings.trust_remote_code):
            shots = settings.king_shots or min(len(self.table.examples), _NEAREST_OF)
            self.table.settings = settings.model_copy(update={"king_shots": shots})
        self.table.shots("challenger")
        self.king = self.table.open_side("king", settings.king or start)
        # --chat-template says how to train. The king keeps its own, unless that refuses the rows.
        with suppress(TiltyardError):
            if settings.chat_template and isinstance(self.king.contestant, LocalModel):
                own = self.table.open_side("king", settings.king or start, chat_template=None)
                assert isinstance(own.contestant, LocalModel)
                for row in held_out:
                    own.contestant.renderer.prompt(row.prompt, row.tools)
                self.king = own

    def __call__(self, run: Run) -> DuelResult | None:
        """Both sides are loaded from disk, so the verdict is about the files that the user gets."""
        if not self.rows:
            say("No rows were held out, so there is no verdict. `tiltyard duel` gives one on other data.")
            return None
        write_text(run.path / "holdout.jsonl", json_lines(map(portable, self.rows)))
        base = self.start.weights if (run.path / "adapter_config.json").exists() else None
        folders = [seed_folder(run.path, number).resolve() for number in range(self.settings.seeds)]
        challengers = [self.table.open_side("challenger", ModelRef(str(one), one, base)) for one in folders]
        try:
            return TextTask(self.table, challengers, self.king, not self.settings.king).run(
                run.path / "duel", refresh=True
            )
        except NothingScored as error:
            warn(f"the model is saved, but there is no verdict. {error}")
            return None
