"""Train a challenger, then prove that it beats the king.

The names in `__all__` are the public surface. Each is imported on first use.
"""

from typing import TYPE_CHECKING

from tiltyard.lazy import lazy

if TYPE_CHECKING:
    from tiltyard.errors import TiltyardError as TiltyardError
    from tiltyard.models.check import check as check
    from tiltyard.models.hub import publish as publish
    from tiltyard.objectives.policy_loss import PolicyLoss as PolicyLoss
    from tiltyard.recipes.ledger import king as king
    from tiltyard.recipes.run import run as run
    from tiltyard.report.page import write_report as write_report
    from tiltyard.stages.chat import chat as chat
    from tiltyard.stages.demo import demo as demo
    from tiltyard.stages.dpo import dpo as dpo
    from tiltyard.stages.duel import duel as duel
    from tiltyard.stages.export import export as export
    from tiltyard.stages.grpo import grpo as grpo
    from tiltyard.stages.inspect import inspect as inspect
    from tiltyard.stages.judge import judge as judge
    from tiltyard.stages.predict import predict as predict
    from tiltyard.stages.pretrain import pretrain as pretrain
    from tiltyard.stages.sft import sft as sft
    from tiltyard.training.rehearsal import dry_run as dry_run

__version__ = "0.1.0"

_HOMES = {
    "PolicyLoss": "objectives.policy_loss",
    "TiltyardError": "errors",
    "chat": "stages.chat",
    "check": "models.check",
    "demo": "stages.demo",
    "dpo": "stages.dpo",
    "dry_run": "training.rehearsal",
    "duel": "stages.duel",
    "export": "stages.export",
    "grpo": "stages.grpo",
    "inspect": "stages.inspect",
    "judge": "stages.judge",
    "king": "recipes.ledger",
    "predict": "stages.predict",
    "pretrain": "stages.pretrain",
    "publish": "models.hub",
    "run": "recipes.run",
    "sft": "stages.sft",
    "write_report": "report.page",
}
__all__ = list(_HOMES)
__getattr__ = lazy(__name__, _HOMES)
