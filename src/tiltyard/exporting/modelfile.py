"""Write Ollama's Modelfile, translating the Jinja chat template into the Go template that Ollama wants.

The Jinja is never parsed. It is rendered on short conversations of placeholder messages, and the result is cut at the
placeholders. The pieces that remain, the separators, are the fixed text that the template writes before, between and
after messages. The Go template loops over the real messages and writes the same separators. Its variable `$last` holds
the role of the message before.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import TemplateError

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.template import apply, keeps_tools
from tiltyard.exporting.gguf_vocabulary import PromptFormat

_PLACEHOLDER_TEXT = "probe_message"
_PLACEHOLDER_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "d", "parameters": {"type": "object"}},
}
_PLACEHOLDER_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_tool", "arguments": {"a": 1}}}
# "calls" stands for an assistant's message with two tool calls. There are two tools and two results as well, which
# shows what the template writes between them.
_TOOL_EXCHANGE = ("user", "calls", "tool", "tool")
# With tools, the two tools and the user's message come first, so the separator before the first call has this index.
_BEFORE_FIRST_CALL = 3
_AFTER_LAST_RESULT = _BEFORE_FIRST_CALL + 4
_LAST_WAS_TOOL = 'eq $last "tool"'
# Ollama sets aside memory for the whole context, so its own default stands unless the model's is shorter.
_OLLAMA_DEFAULT_CONTEXT = 4096


@dataclass
class _ToolFragments:
    """The pieces of a Go template that handle tools."""

    header: str
    """The system prompt and the list of tools, up to the first user's message."""
    calls: str
    """An assistant's tool calls."""
    results: str
    """A message with a tool's result."""
    result_to_user: str
    result_to_assistant: str
    result_to_answer: str
    """The end of a prompt whose last message is a result."""


def modelfile(gguf_name: str, prompt_format: PromptFormat, context_length: int) -> str:
    """Return the text of a Modelfile for the GGUF file `gguf_name`, which lies in the same folder."""
    template = _go_template(prompt_format) if prompt_format.template else "{{ .Prompt }}"
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']

    for stop in prompt_format.tokenizer.convert_ids_to_tokens(prompt_format.stop_ids):
        # The GGUF file names the stop tokens too, so one that cannot be quoted is safely left to it.
        if re.fullmatch(r'[^"\s]+', stop):
            lines.append(f'PARAMETER stop "{stop}"')

    parameters = dict(prompt_format.sampling)
    # Ollama's default penalty would change greedy answers.
    parameters["repeat_penalty"] = prompt_format.generation_config.get("repetition_penalty") or 1
    if context_length < _OLLAMA_DEFAULT_CONTEXT:
        parameters["num_ctx"] = context_length
    lines += [f"PARAMETER {name} {value:g}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _go_template(prompt_format: PromptFormat) -> str:
    """Return a Go template that writes the same prompts as the chat template."""
    try:
        before_user, user_to_answer = _separators(prompt_format, ["user"])
        _, user_to_assistant, assistant_to_user, _ = _separators(prompt_format, ["user", "assistant", "user"])
    except (TemplateError, ValueError) as error:
        raise TiltyardError("Ollama cannot be given this chat template. Export without --gguf.") from error
    try:
        before_system, system_to_user, _ = _separators(prompt_format, ["system", "user"])
    except (TemplateError, ValueError):
        # The template has no system role, so the system prompt joins the first message.
        before_system = before_user
        system_to_user = "\n\n"

    one_turn = [user_to_assistant, assistant_to_user]
    expected = [before_user, *one_turn, *one_turn, user_to_answer]
    if _separators(prompt_format, ["user", "assistant", "user", "assistant", "user"]) != expected:
        warn("the chat template does not treat every turn alike, so Ollama's is exact for the first turn only.")

    with_system = _go_text(before_system) + _go_actions(".System") + _go_text(system_to_user)
    header = _go_if(".System", with_system, otherwise=_go_text(before_user))
    to_user = _go_text(assistant_to_user)
    to_assistant = _go_text(user_to_assistant)
    to_answer = _go_text(user_to_answer)
    calls = ""
    results = ""

    tools = _tool_fragments(prompt_format, user_to_assistant)
    if tools:
        header = _go_if(".Tools", tools.header, otherwise=header)
        to_user = _go_if(_LAST_WAS_TOOL, tools.result_to_user, otherwise=to_user)
        to_assistant = _go_if(_LAST_WAS_TOOL, tools.result_to_assistant, otherwise=to_assistant)
        to_answer = _go_if(_LAST_WAS_TOOL, tools.result_to_answer, otherwise=to_answer)
        calls = tools.calls
        results = tools.results

    content = _go_actions(".Content")
    remember_role = _go_actions("$last = .Role")
    # The header already ends with what opens the first user's message.
    user_message = _go_if('eq .Role "user"', _go_if("$last", to_user) + content + remember_role)
    assistant_message = _go_if('eq .Role "assistant"', to_assistant + content + calls + remember_role)
    messages = _go_range(".Messages", user_message + assistant_message + results)
    return header + _go_actions('$last := ""') + messages + to_answer


def _tool_fragments(prompt_format: PromptFormat, user_to_assistant: str) -> _ToolFragments | None:
    """Return the Go template's pieces for tools, or None unless the chat template writes tools and calls as JSON."""
    if not keeps_tools(prompt_format.tokenizer, prompt_format.template or ""):
        return None

    def separators(*roles: str) -> list[str]:
        return _separators(prompt_format, roles, with_tools=True)

    # A template that writes tools in another way gives another number of separators, and the unpacking fails.
    try:
        *around_tools, _ = separators("user")
        before_system, *around_tools_after_system, _ = separators("system", "user")
        exchange = separators(*_TOOL_EXCHANGE)[_BEFORE_FIRST_CALL:]
        before_calls, between_calls, calls_to_result, between_results, result_to_answer = exchange
        result_to_assistant = separators(*_TOOL_EXCHANGE, "assistant", "user")[_AFTER_LAST_RESULT]
        result_to_user = separators(*_TOOL_EXCHANGE, "user")[_AFTER_LAST_RESULT]

        writes_whole_tool = json.dumps(_PLACEHOLDER_TOOL) in _render(prompt_format, ["user"], with_tools=True)
        tools_after_system = _go_tool_list(around_tools_after_system, writes_whole_tool)
        tools_alone = _go_tool_list(around_tools, writes_whole_tool)
        calls = _go_tool_calls(before_calls, between_calls, user_to_assistant)
    except (TemplateError, ValueError, TypeError, IndexError):
        warn("the chat template does not write its tools and calls as plain JSON, so Ollama's has no tools.")
        return None

    with_system = _go_text(before_system) + _go_actions(".System") + tools_after_system
    to_result = _go_if(_LAST_WAS_TOOL, _go_text(between_results), otherwise=_go_text(calls_to_result))
    return _ToolFragments(
        header=_go_if(".System", with_system, otherwise=tools_alone),
        calls=calls,
        results=_go_if('eq .Role "tool"', to_result + _go_actions(".Content", "$last = .Role")),
        result_to_user=_go_text(result_to_user),
        result_to_assistant=_go_text(result_to_assistant),
        result_to_answer=_go_text(result_to_answer),
    )


def _go_tool_list(separators: list[str], writes_whole_tool: bool) -> str:
    """Return the piece that lists the tools, each as JSON: either all of it, or only its `function`."""
    before, between, after = separators
    tool = _go_if("$at", _go_text(between)) + _go_actions("json ." if writes_whole_tool else "json .Function")
    return _go_text(before) + _go_range("$at, $_ := .Tools", tool) + _go_text(after)


def _go_tool_calls(before_calls: str, between_calls: str, user_to_assistant: str) -> str:
    """Return the piece that writes an assistant's calls. Raise ValueError if they are not plain JSON after a tag."""
    # The tag, such as <tool_call>, is the last word before the first call, if that is no part of the turn's opening.
    words = before_calls.removeprefix(user_to_assistant).split()
    tag = words[-1] if words else ""
    if tag:
        after_call, _, after_tag = between_calls.rpartition(tag)
    else:
        after_call = between_calls
        after_tag = ""
    if re.search(r'[{}"]', tag) or not before_calls.endswith(tag + after_tag):
        raise ValueError(tag)

    newline_after_content = _go_if("$said", _go_text("\n"))
    call = (
        _go_if("$at", _go_text(after_call), otherwise=newline_after_content)
        + _go_text(tag + after_tag + '{"name": "')
        + _go_actions(".Function.Name")
        + _go_text('", "arguments": ')
        + _go_actions(".Function.Arguments")
        + _go_text("}")
    )
    # Ollama finds calls in an answer by the bare text that comes first under `if .ToolCalls`, printed or not.
    unprinted_tag = _go_if("false", tag)
    all_calls = _go_actions("$said := .Content") + _go_range("$at, $_ := .ToolCalls", call)
    return _go_if(".ToolCalls", unprinted_tag + all_calls)


def _separators(prompt_format: PromptFormat, roles: Sequence[str], with_tools: bool = False) -> list[str]:
    """Return the text that the chat template writes before, between and after the messages, tools and calls."""
    placeholders = [
        _PLACEHOLDER_TEXT,
        json.dumps(_PLACEHOLDER_TOOL),
        json.dumps(_PLACEHOLDER_TOOL["function"]),
        json.dumps(_PLACEHOLDER_CALL["function"]),
    ]
    any_placeholder = "|".join(re.escape(placeholder) for placeholder in placeholders)
    return re.split(any_placeholder, _render(prompt_format, roles, with_tools))


def _render(prompt_format: PromptFormat, roles: Sequence[str], with_tools: bool) -> str:
    """Return the prompt for placeholder messages with these roles, without a BOS that Ollama adds by itself."""
    two_calls = {"role": "assistant", "content": "", "tool_calls": [_PLACEHOLDER_CALL] * 2}
    messages = [two_calls if role == "calls" else {"role": role, "content": _PLACEHOLDER_TEXT} for role in roles]
    tools = [_PLACEHOLDER_TOOL] * 2 if with_tools else None
    text = apply(prompt_format.tokenizer, prompt_format.template or "", messages, tools, add_generation_prompt=True)
    return text.removeprefix(prompt_format.tokenizer.bos_token) if prompt_format.adds_bos else text


def _go_actions(*actions: str) -> str:
    return "".join("{{ " + action + " }}" for action in actions)


def _go_if(condition: str, then: str, otherwise: str = "") -> str:
    else_branch = _go_actions("else") + otherwise if otherwise else ""
    return _go_actions(f"if {condition}") + then + else_branch + _go_actions("end")


def _go_range(items: str, body: str) -> str:
    return _go_actions(f"range {items}") + body + _go_actions("end")


def _go_text(text: str) -> str:
    """Return an action that prints `text` as a Go string, so that braces and quotes in a system prompt stay text."""
    quoted = json.dumps(text, ensure_ascii=False)
    escaped = "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
    return _go_actions(escaped)
