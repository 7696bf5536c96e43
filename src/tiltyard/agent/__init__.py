"""Train a coding agent on recorded trajectories, and put it through the gates that a challenger must pass.

Each command of `tiltyard agent` is one name in `__all__`, imported on first use. `Repair` is an environment.

"The competition" is Albedo, a competition for coding agents, whose rules are the default profile (see `profile.py`).
The code uses these words:

- *Genesis* is the model that every entrant starts from, and a *gate* is a pass-or-fail test of a trained one.
- A *harness* is a program that runs an agent, such as SWE-agent. A *trace* is a session in a harness's own format.
- A *trajectory* is one recorded session, and an *instance* is the task that it worked on.
- A *turn* is one message from the agent, and a *prefix* is the conversation up to a turn.
- A *sample* is a prefix for an agent to continue, and a *rollout* is that continuation, of at most *horizon* turns.
- A sample's *phase* says where its prefix ends: in the first two turns (`cold`), before the first edit, or after it.
- A *contract* is the command with which a sample must submit: `echo`, a *marker* and a *tail*. A *salt* seeds its draw.
- A *pack* is a file of training rows. A *gold* turn is one that a pack teaches as right.
- The *chain* is the gate that rejects the agent's first submit, to see whether it keeps working. The
  *requester* plays the user in it.

The subpackages read best in this order, and each imports only from those before it:

- `turns`: the text of a conversation, and what its commands do;
- `datasets`: recorded trajectories, the samples cut from them, and packs of training rows;
- `envs`: what writes an agent's turns, and what answers its commands;
- `gates`: the pass-or-fail tests;
- `judges`: a language model's score for a duel.
"""

from tiltyard.core.lazy import lazy

_MODULE_OF = {
    "import_traces": "datasets.convert",
    "pack": "datasets.sft_pack",
    "inspect": "datasets.preview",
    "sft": "training",
    "export": "exporting",
    "check": "gates.submission",
    "duel": "gates.duel",
    "chain_pack": "datasets.chain_packs",
    "chain_gold": "datasets.chain_packs",
    "chain": "gates.chain",
    "dpo_pack": "datasets.preference_pack",
    "dpo": "training",
    "policy": "gates.policy",
    "rl": "training",
    "judge": "judges.judge",
    "Repair": "envs.repair",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy(__name__, _MODULE_OF)
