"""The layout of `--help`: the few flags that matter come first, and the rest follow in named groups."""

from collections.abc import Mapping
from typing import Any

from cyclopts.help import DefaultFormatter, HelpPanel

# A list that is no longer than this is easier to read whole.
_SHORT_LIST = 14
_MAIN = "Main options"
_OTHER = "Other options"

_COMMAND_GROUPS = {
    "Train a model": "auto demo sft distill tune inspect",
    "Decide whether it wins": "duel review judge report",
    "Use it": "predict chat serve export check publish",
    "Train in other ways": "dpo kto reward grpo pretrain",
    "Chain stages": "run king",
    "Other kinds of model": "chess agent robot",
}
# A required flag is a main option too. One that is in no group is among the other options.
_FLAG_GROUPS = {
    _MAIN: """model data out challenger king teacher labels schema metric tolerance holdout port fallback
        min-confidence audit against prompt minutes params train-data-dir overwrite json""",
    "The duel": """king-system king-shots king-price challenger-system challenger-shots challenger-price shots-data
        margin samples seeds stop-early strict-length by group time limit""",
    "The teacher": "teacher-system teacher-shots teacher-price teacher-depth teacher-moves job max-calls min-score",
    "Reading data": """eval-data eval-data-dir reviewed split task prompt-column pair-column answer-column text-column
        messages-column image-column fetch-images skip-bad-rows skip-tokenizer-check cache-dir""",
    "Training": """epochs max-steps train-iters batch-size lr schedule schedule-options warmup weight-decay
        max-grad-norm optimizer seed shuffle keep-best loss beta label-smoothing simpo-gamma sft-weight good-weight
        bad-weight centring lr-scheduler wd backbone-lr use-ema dropout augment shake shift""",
    "Labels": "recall precision-of none-label none-share",
    "Which weights train": """full frozen frozen-layers lora-r lora-alpha lora-targets lora-layers add-tokens
        finetune-backbone finetune-text-encoder""",
    "The model's shape": """config tokenizer vocab-size preset context width layers heads mlp max-params backbone
        text-encoder embedding-dim num-attn-heads num-vis-instr-attn-layers num-proprio-attn-layers
        num-shared-attn-layers num-branch-attn-layers""",
    "Prompts and sampling": "system chat-template max-seq-len image-options max-new-tokens temperature top-k top-p",
    "Tools and environments": "environment environment-kwargs tools max-turns tool-seconds tool-chars",
    "Hardware and memory": """cpu precision int8 load-in-4bit fsdp micro-batch-tokens gradient-checkpointing
        trust-remote-code num-workers memory-limit use-compile""",
    "Checkpoints, logs and uploads": """save-steps keep-checkpoints eval-steps report-to push-to-hub public log
        checkpoint val-freq interm-ckpt-freq base-log-dir exp-log-dir run-log-dir""",
}


class GroupedHelp(DefaultFormatter):
    """Draws a long list of commands or flags as several titled panels."""

    def __call__(self, console: Any, options: Any, panel: HelpPanel) -> None:
        for group in _grouped(panel):
            super().__call__(console, options, group)


def _grouped(panel: HelpPanel) -> list[HelpPanel]:
    if len(panel.entries) <= _SHORT_LIST:
        return [panel]
    groups = _COMMAND_GROUPS if panel.format == "command" else _FLAG_GROUPS
    entries: dict[str, list[Any]] = {title: [] for title in [*groups, _OTHER]}
    for entry in panel.entries:
        entries[_MAIN if entry.required else _title(entry.names, groups)].append(entry)
    panels = [panel.copy(title=title, entries=members) for title, members in entries.items() if members]
    # The commands of `agent` are in no group, and keep their one panel.
    return panels if len(panels) > 1 else [panel]


def _title(names: tuple[str, ...], groups: Mapping[str, str]) -> str:
    name = names[0].removeprefix("--") if names else ""
    return next((title for title, members in groups.items() if name in members.split()), _OTHER)
