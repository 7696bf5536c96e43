"""Choose the chat template. What Tiltyard adds is Jinja too, so a saved model carries all of it."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.text import read_small
from tiltyard.data.rows.row import Message

_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_call", "arguments": {"a": "probe_value"}}}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "d", "parameters": _SCHEMA}}
_TOOL_CHAT: list[Message] = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": "call00001"},
]


def apply(tokenizer: Any, template: str, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
    return str(
        tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=ask
        )
    )


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def choose_template(tokenizer: Any, override: str | None, system: str | None, uses_tools: bool) -> tuple[str, str]:
    """The template, and the one for conversations with a system message, which differs if the first loses that."""
    if override and override != "builtin":
        template = read_override(override) or ""
    elif tokenizer.chat_template and not override:
        template = str(tokenizer.get_chat_template(tools=[_TOOL] if uses_tools else None))
    else:
        if not override:
            say(f"{tokenizer.name_or_path} has no chat template, so the built-in one is used.")
        # Turns end with EOS and open with ordinary words: a base model has never trained any other marker.
        plain = f"{{%- set starts_with_bos = {json.dumps(adds_bos(tokenizer))} -%}}\n" + _builtin("plain")
        template = _builtin("tools") + plain
    if not _shows(tokenizer, template) and _shows(tokenizer, _builtin("parts") + template):
        template = _builtin("parts") + template
    try:
        shown = apply(tokenizer, template, [{"role": "user", "content": "probe_question"}], ask=True)
    except Exception as error:
        raise TiltyardError(
            f"The chat template fails: {first_line(error)}. Fix it, or use --chat-template builtin."
        ) from error
    if "probe_question" not in shown:
        raise TiltyardError("The chat template leaves out the user's message. Fix it, or use --chat-template builtin.")
    head, fold = "", "" if _shows(tokenizer, template, "system") else _builtin("system")
    if uses_tools and not keeps_tools(tokenizer, template):
        say("The chat template drops tool calls, so the built-in template for tools is put in front of it.")
        head = _builtin("tools")
    if system is not None:
        default = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
        opening = f"{{%- if messages[0]['role'] != 'system' -%}}{{%- set messages = [{default}] + messages -%}}"
        head = opening + "{%- endif -%}\n" + head
    return head + template, head + fold + template


def _shows(tokenizer: Any, template: str, role: str = "user") -> bool:
    chat = [{"role": role, "content": "probe_text"}, {"role": "user", "content": "q"}][: 1 if role == "user" else 2]
    try:
        return "probe_text" in apply(tokenizer, template, chat, ask=True).lower()
    except Exception:
        return False


def _builtin(name: str) -> str:
    return (files("tiltyard.data.rendering") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def read_override(override: str | None) -> str | None:
    """The text behind --chat-template, where that names a file."""
    if not override or override == "builtin" or "{{" in override or "{%" in override:
        return override
    if not os.path.isfile(override):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise TiltyardError(f"--chat-template {override} does not exist. Give a Jinja file, or 'builtin'.")
    return read_small(Path(override), "Give a Jinja file, or 'builtin'.")


def keeps_tools(tokenizer: Any, template: str) -> bool:
    try:
        text = apply(tokenizer, template, _TOOL_CHAT, [_TOOL], ask=True)
    except Exception:  # Templates refuse roles that they do not know, each in its own way.
        return False
    return all(word in text for word in ("probe_tool", "probe_call", "probe_value", "probe_result"))
