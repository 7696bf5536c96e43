"""The settings of the chess commands. Nothing here imports torch or python-chess, so help is quick."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_serializer, model_validator

from tiltyard.core.settings import Settings
from tiltyard.data.settings import Source
from tiltyard.exporting.settings import HubSettings
from tiltyard.training.settings import LoopSettings, Schedule

DEFAULT_DATA = "dlouapre/lichess_2025-01_1M"
DEFAULT_OUT = Path("my_model/final_model")

# The fields' own defaults are the board preset's. Another preset replaces these, unless the user set them.
_PRESET_DEFAULTS: dict[str, dict[str, Any]] = {
    "board": {},
    "template": {
        "tokenizer": "moves",
        "width": 128,
        "layers": 4,
        "heads": 4,
        "mlp": 384,
        "random_games": 0.0,
        "batch_size": 32,
        "lr": 5e-4,
        "weight_decay": 0.01,
        "warmup": 0.1,
    },
    "squares": {
        "width": 64,
        "layers": 8,
        "heads": 1,
        "mlp": 64,
        "random_games": 0.0,
        "batch_size": 256,
        "epochs": 3.0,
        "lr": 1.2e-2,
        "weight_decay": 0.05,
    },
}


class _Games(Settings):
    """How games are read, for every command that reads them."""

    split: str | None = None
    """The split of a Hub data set, such as `train[:1000]`. Default: `train`."""
    max_games: int | None = Field(None, ge=1)
    """Read only this many games."""
    cache_dir: Path | None = None
    """Where games and a teacher's labels are kept. Default: assets/tiltyard in the Hugging Face cache."""

    @field_serializer("data", "openings", check_fields=False)
    def _name_source(self, source: Source) -> str | None:
        if source is None:
            return None
        return str(source) if isinstance(source, str | Path) else "<rows in memory>"


class _Train(Settings):
    """The data, the model and the teacher. They have a class of their own so that help lists them first."""

    data: Source = DEFAULT_DATA
    """Games: PGN (plain, .gz or .zst), the challenge's text or Parquet, a folder, a quoted glob or a Hub data set."""
    out: Path = DEFAULT_OUT
    """The run's folder, and the finished entry. Repeat the command to resume."""
    preset: Literal["board", "template", "squares"] = "board"
    """A transformer over moves with a memory of the board, the challenge's own GPT, or --teacher's, over squares."""
    teacher: str | None = None
    """A UCI engine to learn from, such as `stockfish`: a program's name or path. It chooses --preset squares."""
    positions: int = Field(140_000, ge=10, le=10**8)
    """The most positions that the teacher labels."""
    teacher_depth: int = Field(1, ge=1, le=30)
    """The teacher's search, in plies. Endings get two more, and tactical positions five."""
    teacher_moves: int = Field(32, ge=2, le=128)
    """How many of a position's best moves the teacher values."""
    tokenizer: Literal["spelled", "moves"] = "spelled"
    """Pieces and squares, which spell every move; or the most frequent whole moves (the template's default)."""
    vocab_size: int = Field(1200, ge=5)
    """The most tokens for --tokenizer moves."""
    context: int = Field(256, ge=32)
    """Train on this many moves of a game, counting both sides'."""
    width: int = Field(160, ge=1, le=2**14)
    """The model's width. Template: 128. Squares: 64."""
    layers: int = Field(3, ge=1, le=256)
    """Transformer blocks. Template: 4. Squares: 8."""
    heads: int = Field(2, ge=1)
    """Attention heads. Template: 4. Squares: 1."""
    mlp: int = Field(336, ge=1, le=2**16)
    """The width inside a block's MLP. Template: 384. Squares: 64."""
    max_params: int = Field(1_000_000, ge=1)
    """Refuse a model with more parameters. The default is the challenge's cap."""
    random_games: float = Field(0.5, ge=0, le=100)
    """Games of random moves generated for each one read, to teach the rules. Only the board preset takes them."""
    holdout: float | None = Field(None, ge=0)
    """Games, or a fraction, set aside for the curve, `eval` and `duel`; 0 for none. Default: a tenth, at most 200."""
    weights: Literal["safetensors", "bin"] = "safetensors"
    """Save model.safetensors, or pytorch_model.bin."""
    cpu: bool = False
    """Use the processor even when there is a GPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type to compute in. Weights are always fp32. Default: bf16 where the hardware has it."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The most positions in one forward pass. Default: from the hardware."""


class TrainSettings(HubSettings, _Games, LoopSettings, _Train):
    """The settings of `tiltyard chess train`."""

    epochs: float = Field(3, gt=0)
    """Passes over the games, or over the labelled positions."""
    batch_size: int = Field(16, ge=1)
    """Games from --data in an optimiser step. Template: 32. Squares: 256 positions."""
    lr: float = Field(1e-2, ge=0)
    """The peak learning rate. Template: 5e-4. Squares: 1.2e-2."""
    schedule: Schedule = "linear"
    """How the learning rate changes after warm-up."""
    warmup: float = Field(0.02, ge=0)
    """Warm-up, in steps or as a fraction of them. Template: 0.1."""
    weight_decay: float = Field(0.05, ge=0)
    """The decay of matrices. Template: 0.01."""
    save_steps: int = Field(500, ge=0)
    """Steps between checkpoints; 0 saves only at the end."""

    @model_validator(mode="after")
    def _apply_preset(self) -> Self:
        """Fill in the preset's defaults, and refuse flags that do not go with it."""
        if self.teacher and "preset" not in self.model_fields_set:
            self._fill_in(preset="squares")
        for name, value in _PRESET_DEFAULTS[self.preset].items():
            if name not in self.model_fields_set:
                self._fill_in(**{name: value})

        if bool(self.teacher) != (self.preset == "squares"):
            raise ValueError("--teacher and --preset squares go together. Give `--teacher stockfish` and no --preset")
        for name in ("positions", "teacher_depth", "teacher_moves"):
            if not self.teacher and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"--{name.replace('_', '-')} needs --teacher")
        if self.preset != "template" and self.tokenizer == "moves":
            raise ValueError("--tokenizer moves needs --preset template")
        if self.preset != "board" and self.random_games:
            raise ValueError("--random-games is for the board preset. Leave it out")
        if self.preset == "template" and self.width % self.heads:
            raise ValueError("the template's --width must be a multiple of --heads")
        return self


class _Playing(Settings):
    """What every command that runs a trained model takes."""

    seed: int = Field(42, ge=0)
    """Seeds every random draw."""
    cpu: bool = False
    """Use the processor even when there is a GPU."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model. Tiltyard's own models do not need it."""


class _Matches(_Playing):
    """The rules of a game that no person watches."""

    on_illegal: Literal["forfeit", "random"] = "forfeit"
    """After three illegal attempts in a game, lose it or make a random move."""


class _Model(Settings):
    """The one model that a command runs."""

    model: str | Path = DEFAULT_OUT
    """A folder or a Hub id."""


class EvalSettings(_Matches, _Games, _Model):
    """The settings of `tiltyard chess eval`."""

    data: Source = None
    """Human games that the model has not seen. Default: those that its training held out."""
    positions: int = Field(500, ge=1)
    """Positions in each test of legality."""
    games: int = Field(100, ge=0)
    """Games against each opponent; 0 for none, which needs no Stockfish."""
    stockfish: Path | None = None
    """The engine. Default: stockfish on PATH or in /usr/games."""
    skill: int = Field(1, ge=0, le=20)
    """Stockfish's Skill Level."""
    move_seconds: float = Field(0.1, gt=0)
    """Stockfish's time for a move."""
    nodes: list[PositiveInt] = Field(default_factory=lambda: [32, 256])
    """The ladder's middle rungs: Stockfish at full skill, searching so many positions a move."""
    fen: str | None = None
    """Play the ladder's games from this position."""
    puzzles: Path | None = None
    """Lichess's puzzle CSV (plain, .gz or .zst), to be solved for a rating."""
    max_puzzles: int = Field(2000, ge=1, le=10**7)
    """Read only this many puzzles."""


class _Sides(Settings):
    """The two models of a duel, and its folder."""

    challenger: str | Path
    """The new model: a folder or a Hub id."""
    king: str | Path
    """The model to beat."""
    out: Path
    """The duel's folder. Repeat the command to resume."""


class DuelSettings(_Matches, _Games, _Sides):
    """The settings of `tiltyard chess duel`."""

    openings: Source = None
    """Games to take openings from. Default: those the challenger held out or, with none, random moves."""
    opening_plies: int = Field(6, ge=1, le=100)
    """Moves in an opening, counting both sides'."""
    pairs: int = Field(50, ge=1)
    """Openings to play, each once with either model as White."""
    margin: float = Field(0, ge=0)
    """The least lead that counts as a win, in points a game."""
    overwrite: bool = False
    """Discard the duel in the folder and start again."""


class PlaySettings(_Playing, _Model):
    """The settings of `tiltyard chess play`."""

    color: Literal["white", "black"] = "white"
    """Your side."""
    fen: str | None = None
    """Start from this position."""
    uci: bool = False
    """Speak the Universal Chess Interface, for a chess GUI."""
