"""Each entry point with its settings class and the options of a tiny job, in a copy of the stored fixtures."""

from pathlib import Path

from released.jobs import ADAPTER, SMALLEST, SPACE, grpo_sections
from robot import stores

import tiltyard
from tiltyard import agent, chess, robot
from tiltyard.agent import settings as of_agent
from tiltyard.arena.settings import DuelSettings, JudgeSettings
from tiltyard.chess import settings as of_chess
from tiltyard.contestants.settings import ChatSettings, PredictSettings
from tiltyard.exporting.settings import ExportSettings
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.preference.settings import DpoSettings, KtoSettings, RewardSettings
from tiltyard.methods.rl.config import GrpoConfig
from tiltyard.methods.settings import FinetuneSettings, InspectSettings
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.robot import settings as of_robot

FIXTURE = Path(__file__).parent / "fixtures/stored-v1"
CPU, OUT, ROWS = {"cpu": True}, {"out": "new"}, {"model": "model", "data": "rows.jsonl"}
STEPS, ASKED = CPU | {"max_steps": 2}, CPU | {"max_new_tokens": 3, "temperature": 0.9}
SIDES = {"challenger": "model", "king": "other"}
PACK = SPACE | {"out_dir": "new"}
GRPO = grpo_sections(2)
GRPO |= {"model": GRPO["model"] | {"name": "model"}, "trainer": GRPO["trainer"] | {"output_dir": "new"}}
PLAYER = {"width": 32, "layers": 1, "heads": 1, "mlp": 8, "data": "games.txt", "holdout": 2, "batch_size": 2}
TEXT = {"data": "rows.jsonl", "config": "model", "max_seq_len": 16, "cache_dir": "corpora"}
STAGE = PACK | STEPS | {"model": "model", "max_seq_len": 1024, "holdout": 0}
PLAYED = SPACE | ASKED | OUT | {"challenger": "model"}
MARKED = [{"prompt": f"Say {at}", "answer": "yes", "label": at % 2} for at in range(4)]
LABELLED = [{"text": text, "label": text[0]} for text in ("an owl", "a saw", "the fig", "two pears", "all", "ten")]

COMMANDS = {
    "sft": (tiltyard.sft, FinetuneSettings, ROWS | OUT | STEPS | ASKED | ADAPTER | {"metric": "f1"}),
    "dpo": (tiltyard.dpo, DpoSettings, ROWS | OUT | STEPS | ADAPTER | {"data": "pairs.jsonl"}),
    "kto": (tiltyard.kto, KtoSettings, ROWS | OUT | STEPS | ADAPTER | {"data": MARKED, "holdout": 0}),
    "reward": (tiltyard.reward, RewardSettings, ROWS | OUT | STEPS | ADAPTER | {"data": "pairs.jsonl"}),
    "distill": (tiltyard.distill, DistillSettings, ROWS | OUT | STEPS | ASKED | {"teacher": "plugins.py:reads"}),
    "grpo": (lambda **sections: tiltyard.grpo(sections), GrpoConfig, GRPO),
    "pretrain": (tiltyard.pretrain, PretrainSettings, TEXT | OUT | STEPS),
    "inspect": (tiltyard.inspect, InspectSettings, ROWS),
    "predict": (tiltyard.predict, PredictSettings, ROWS | ASKED | {"out": "new.jsonl", "limit": 2}),
    "chat": (lambda **options: tiltyard.chat(**options).ask("Hi"), ChatSettings, ASKED | {"model": "model"}),
    "duel": (tiltyard.duel, DuelSettings, SIDES | OUT | ASKED | {"data": "rows.jsonl", "metric": "f1", "limit": 7}),
    "judge": (tiltyard.judge, JudgeSettings, OUT | {"run": "duel", "limit": 2}),
    "export": (tiltyard.export, ExportSettings, OUT | CPU | {"adapter": "model"}),
    "chess train": (chess.train, of_chess.TrainSettings, PLAYER | OUT | STEPS),
    "chess eval": (chess.evaluate, of_chess.EvalSettings, CPU | {"model": "chess", "positions": 2, "games": 0}),
    "chess duel": (chess.duel, of_chess.DuelSettings, CPU | OUT | {"challenger": "chess", "king": "chess", "pairs": 1}),
    "robot train": (robot.train, of_robot.TrainSettings, stores.options("train.zarr", "new", **SMALLEST)),
    "agent pack": (agent.pack, of_agent.PackSettings, PACK | {"max_examples": 4}),
    "agent chain-pack": (agent.chain_pack, of_agent.ChainPackSettings, PACK | {"max_groups": 1}),
    "agent chain-gold": (agent.chain_gold, of_agent.ChainGoldSettings, PACK | {"max_groups": 1}),
    "agent sft": (agent.sft, of_agent.SftSettings, STAGE | {"batch_size": 1}),
    "agent rl": (agent.rl, of_agent.RlSettings, STAGE | {"max_new_tokens": 3, "prompts": 1, "generations": 2}),
    "agent duel": (agent.duel, of_agent.DuelSettings, PLAYED | {"king": "other", "samples": 1, "turns": 1}),
    "agent chain": (agent.chain, of_agent.ChainSettings, PLAYED | {"samples": 1, "turns": 1}),
    "agent judge": (
        agent.judge,
        of_agent.JudgeSettings,
        SPACE | {"run": "agent-duel", "reference": "recorded", "limit": 1},
    ),
}
