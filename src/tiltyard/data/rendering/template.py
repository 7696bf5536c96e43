"""Choose the chat template, and make up for what it lacks.

A template is tested with probes: sample conversations whose words are then looked for in its output. What it cannot
show, such as tools or a system message, is rewritten by a built-in piece that is put in front of it. Those pieces, in
`templates/`, are Jinja too, so a saved model carries all of it.
"""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.text import read_small
from tiltyard.data.rows.row import Message

_USER_PROBE: list[Message] = [{"role": "user", "content": "probe_text"}]
_SYSTEM_PROBE: list[Message] = [{"role": "system", "content": "probe_text"}, {"role": "user", "content": "q"}]

_PROBE_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "d", "parameters": _PROBE_PARAMETERS},
}
_PROBE_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "probe_call", "arguments": {"a": "probe_value"}},
}
_TOOL_PROBE: list[Message] = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": "call00001"},
]


def apply(
    tokenizer: Any, template: str, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False
) -> str:
    """Return the text of messages in a chat template. The generation prompt is the text that opens an answer."""
    return str(
        tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    )


def choose_template(tokenizer: Any, override: str | None, system: str | None, uses_tools: bool) -> tuple[str, str]:
    """Return the chat template to start with, and the one to use once a conversation has a system message.

    They differ only if the first would lose that message. `override` is --chat-template, and `system` is --system.
    """
    template = _base_template(tokenizer, override, uses_tools)
    if not _shows_probe(tokenizer, template, _USER_PROBE):
        # The template of an image-text model may read a message's content only as a list of parts.
        with_parts = _builtin("parts") + template
        if _shows_probe(tokenizer, with_parts, _USER_PROBE):
            template = with_parts
    _require_user_message(tokenizer, template)

    system_fallback = "" if _shows_probe(tokenizer, template, _SYSTEM_PROBE) else _builtin("system")
    prefix = ""
    if system is not None:
        prefix += _default_system_message(system)
    if uses_tools and not keeps_tools(tokenizer, template):
        say("The chat template drops tool calls, so the built-in template for tools is put in front of it.")
        prefix += _builtin("tools")
    return prefix + template, prefix + system_fallback + template


def read_override(override: str | None) -> str | None:
    """Return the text of the file that --chat-template names. Jinja itself, "builtin" and None come back unchanged."""
    if not override or override == "builtin" or "{{" in override or "{%" in override:
        return override
    if not os.path.isfile(override):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise TiltyardError(f"--chat-template {override} does not exist. Give a Jinja file, or 'builtin'.")
    return read_small(Path(override), "Give a Jinja file, or 'builtin'.")


def keeps_tools(tokenizer: Any, template: str) -> bool:
    """Return whether a template shows the tools on offer, a call with its arguments, and the call's result."""
    try:
        text = apply(tokenizer, template, _TOOL_PROBE, [_PROBE_TOOL], add_generation_prompt=True)
    except Exception:  # Templates refuse roles that they do not know, each in its own way.
        return False
    return all(word in text for word in ("probe_tool", "probe_call", "probe_value", "probe_result"))


def adds_bos(tokenizer: Any) -> bool:
    """Return whether the tokenizer puts a beginning-of-sequence token before a plain text."""
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def _base_template(tokenizer: Any, override: str | None, uses_tools: bool) -> str:
    """Return the template that the user asked for, or else the model's own, or else the built-in one."""
    if override and override != "builtin":
        return read_override(override) or ""
    if not override:
        if tokenizer.chat_template:
            return str(tokenizer.get_chat_template(tools=[_PROBE_TOOL] if uses_tools else None))
        say(f"{tokenizer.name_or_path} has no chat template, so the built-in one is used.")
    # Turns end with EOS and open with ordinary words, since a base model has never trained any other marker.
    bos_setting = f"{{%- set starts_with_bos = {json.dumps(adds_bos(tokenizer))} -%}}\n"
    return _builtin("tools") + bos_setting + _builtin("plain")


def _require_user_message(tokenizer: Any, template: str) -> None:
    """Raise if the template cannot show even one message of the user's."""
    try:
        text = apply(tokenizer, template, [{"role": "user", "content": "probe_question"}], add_generation_prompt=True)
    except Exception as error:
        raise TiltyardError(
            f"The chat template fails: {first_line(error)}. Fix it, or use --chat-template builtin."
        ) from error
    if "probe_question" not in text:
        raise TiltyardError("The chat template leaves out the user's message. Fix it, or use --chat-template builtin.")


def _shows_probe(tokenizer: Any, template: str, probe: list[Message]) -> bool:
    """Return whether the template accepts the probe, and shows its "probe_text" in any letter case."""
    try:
        return "probe_text" in apply(tokenizer, template, probe, add_generation_prompt=True).lower()
    except Exception:
        return False


def _default_system_message(system: str) -> str:
    """Return Jinja that gives this system message to a conversation that has none."""
    message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    return (
        f"{{%- if messages[0]['role'] != 'system' -%}}{{%- set messages = [{message}] + messages -%}}{{%- endif -%}}\n"
    )


def _builtin(name: str) -> str:
    """Return the text of one of the built-in pieces."""
    return (files("tiltyard.data.rendering") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
