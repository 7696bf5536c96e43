"""Train a challenger, then prove that it beats the king.

The names in `__all__` are the public surface. Each is imported on first use.
"""

from typing import TYPE_CHECKING

from tiltyard.core.lazy import lazy
from tiltyard.core.threads import limit_spinning

if TYPE_CHECKING:
    from tiltyard.arena.judge import judge as judge
    from tiltyard.arena.text import duel as duel
    from tiltyard.core.errors import TiltyardError as TiltyardError
    from tiltyard.exporting.check import check as check
    from tiltyard.exporting.export import export as export
    from tiltyard.exporting.hub import publish as publish
    from tiltyard.generation.chat import chat as chat
    from tiltyard.generation.predict import predict as predict
    from tiltyard.methods.distilling.run import distill as distill
    from tiltyard.methods.inspect import inspect as inspect
    from tiltyard.methods.preference.dpo import dpo as dpo
    from tiltyard.methods.preference.kto import kto as kto
    from tiltyard.methods.preference.reward import reward as reward
    from tiltyard.methods.research import load as load
    from tiltyard.methods.research import logprobs as logprobs
    from tiltyard.methods.research import sample as sample
    from tiltyard.methods.research import train as train
    from tiltyard.methods.rl.grpo import grpo as grpo
    from tiltyard.methods.rl.policy_loss import PolicyLoss as PolicyLoss
    from tiltyard.methods.supervised.pretrain import pretrain as pretrain
    from tiltyard.methods.supervised.sft import sft as sft
    from tiltyard.recipes.demo import demo as demo
    from tiltyard.recipes.ledger import king as king
    from tiltyard.recipes.run import run as run
    from tiltyard.report.page import write_report as write_report
    from tiltyard.reviewing.run import review as review
    from tiltyard.scoring.sql import Database as Database
    from tiltyard.search.auto import auto as auto
    from tiltyard.search.tuning import tune as tune
    from tiltyard.serving.server import serve as serve
    from tiltyard.training.estimate import dry_run as dry_run

__version__ = "0.1.0"

_MODULE_OF = {
    "Database": "scoring.sql",
    "PolicyLoss": "methods.rl.policy_loss",
    "TiltyardError": "core.errors",
    "auto": "search.auto",
    "chat": "generation.chat",
    "check": "exporting.check",
    "demo": "recipes.demo",
    "distill": "methods.distilling.run",
    "dpo": "methods.preference.dpo",
    "dry_run": "training.estimate",
    "duel": "arena.text",
    "export": "exporting.export",
    "grpo": "methods.rl.grpo",
    "inspect": "methods.inspect",
    "judge": "arena.judge",
    "king": "recipes.ledger",
    "kto": "methods.preference.kto",
    "load": "methods.research",
    "logprobs": "methods.research",
    "predict": "generation.predict",
    "pretrain": "methods.supervised.pretrain",
    "publish": "exporting.hub",
    "review": "reviewing.run",
    "reward": "methods.preference.reward",
    "run": "recipes.run",
    "sample": "methods.research",
    "serve": "serving.server",
    "sft": "methods.supervised.sft",
    "train": "methods.research",
    "tune": "search.tuning",
    "write_report": "report.page",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy(__name__, _MODULE_OF)

limit_spinning()
