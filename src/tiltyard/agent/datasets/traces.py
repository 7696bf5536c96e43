"""Read traces, the files that other harnesses record, as conversations in which each turn has one bash block.

Three kinds are known: mini-swe-agent files, SWE-agent files and OpenAI-style tool-call logs.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.protocol import observation, opening_length
from tiltyard.agent.turns.submit import instructions, usual_contract
from tiltyard.agent.turns.templates import SYSTEM
from tiltyard.agent.turns.tool_calls import ToolCallTranslator
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest
from tiltyard.data.files.json_files import read_json
from tiltyard.data.files.records import Record, clear_errors, column_key, open_text
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import BadRow, as_text, conversation
from tiltyard.data.rows.row import Message

_MESSAGE_KEYS = ("history", "messages", "conversations", "conversation", "trajectory")
# What known harnesses put before and after the text of the issue.
_TASK_DELIMITERS = (
    ("<pr_description>", "</pr_description>"),
    ("<issue_description>", "</issue_description>"),
    ("ISSUE:\n", "\nINSTRUCTIONS:"),
)
_INSTANCE_ID = re.compile(r"[A-Za-z][\w.-]*__[\w.-]+")


@dataclass
class Trace:
    """A recorded session, converted and ready to be stored."""

    instance_id: str
    messages: list[Message]
    language: str


def read_traces(path: Path, dropped: ReadReport) -> Iterator[Record]:
    """Yield a record for each session in a file. A file whose records are messages is one session."""
    try:
        with clear_errors(path), open_text(path) as file:
            records = read_json(file, str(path), (*_MESSAGE_KEYS, "instance_id", "role"), dropped)
            first = next(records, Record(str(path), {}, "the file is empty."))
            if "role" not in first.fields:
                yield first
                yield from records
                return
            messages = [first, *records]
            broken = [message for message in messages if message.fault]
            yield broken[0] if broken else Record(str(path), {"messages": [message.fields for message in messages]})
    except (OSError, EOFError, ValueError) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Save or fetch it again.") from error


def to_trace(record: Record, path: Path, profile: Profile, brief: bool, dropped: ReadReport) -> Trace:
    """Convert a session, or raise BadRow. With `brief`, a few lines replace the harness's instructions."""
    if record.fault:
        raise BadRow(record.fault)
    cells = {column_key(name): value for name, value in record.fields.items()}
    message_key = next((name for name in _MESSAGE_KEYS if cells.get(name)), None)
    if not message_key:
        raise BadRow("this is no trajectory: it has neither `messages` nor `history`.")

    contract = usual_contract(profile)
    translator = ToolCallTranslator(contract.command)
    recorded = cells[message_key]
    if isinstance(recorded, list) and all(isinstance(message, dict) for message in recorded):
        recorded = [message for message in recorded if not message.get("is_demo") and message.get("role") != "exit"]
        if any("action" in message for message in recorded):
            recorded = list(_convert_swe_agent(recorded, translator))
    original = conversation(recorded, dropped, record.where)
    for warning in _conversion_warnings(original):
        dropped.note(warning, record.where)
    messages = list(_convert_tool_calls(original, translator))

    length = opening_length(messages)
    user_texts = [message["content"] for message in messages[:length] if message["role"] == "user"]
    if not user_texts:
        raise BadRow("no user message states a task before the agent's first turn.")
    task = _issue_text(user_texts[-1])
    if brief:
        messages[:length] = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": f"{task}\n\n{instructions(contract)}"},
        ]
    elif message_key == "history" or any("tool_calls" in message for message in original):
        # The recorded prompt describes tools that the converted turns no longer call.
        if messages[0]["role"] == "system":
            messages[0] = {"role": "system", "content": f"{messages[0]['content']}\n\n{SYSTEM}"}
        else:
            messages.insert(0, {"role": "system", "content": SYSTEM})

    instance_id = cells.get("instance_id") or _instance_in_name(path) or f"task-{digest(task.split())}"
    language = as_text(cells.get("language")).lower() or "python"
    return Trace(as_text(instance_id).strip(), messages, language)


def _convert_swe_agent(history: list[dict[str, Any]], translator: ToolCallTranslator) -> Iterator[Message]:
    """Yield SWE-agent's history with its actions as code blocks, and what answers them as observations."""
    first_turn = opening_length(history)
    for index, entry in enumerate(history):
        if entry.get("role") == "assistant" and entry.get("action"):
            yield _assistant_turn(as_text(entry.get("thought")), translator.action(as_text(entry["action"])))
            continue
        for message in conversation([entry]):
            if index > first_turn and message["role"] != "assistant":
                output = message["content"].replace("\r\n", "\n").removeprefix("OBSERVATION:\n")
                yield {"role": "user", "content": observation("swe_agent", output)}
            else:
                yield message


def _conversion_warnings(messages: list[Message]) -> Iterator[str]:
    """Yield a warning for each thing that the layout of one bash block a turn has no place for."""
    for message in messages:
        calls = [call for call in message.get("tool_calls", ()) if call["function"]["name"] != "think"]
        if len(calls) > 1:
            yield "a turn keeps only its first tool call, and that call's result."
        if "reasoning_content" in message and "tool_calls" not in message:
            yield "reasoning is kept only where its turn calls a tool."
        if message.get("weight") == 0:
            yield "a mask is not kept, so a masked turn may be trained."


def _convert_tool_calls(messages: list[Message], translator: ToolCallTranslator) -> Iterator[Message]:
    """Yield the messages with each turn's first call as a code block, and that call's result as a user's message.

    A `think` call joins the next turn's thought.
    """
    thoughts: list[str] = []
    pending_call: Message | None = None
    for message in messages:
        role = message["role"]
        text = message["content"].replace("```mswea_bash_command", "```bash")
        if role == "tool":
            if pending_call and _answers_call(message, pending_call):
                pending_call = None
                yield {"role": "user", "content": text if text.strip() else "(no output)"}
        elif role == "assistant" and message.get("tool_calls"):
            pending_call = None
            thoughts += [message.get("reasoning_content", ""), text]
            for call in message["tool_calls"]:
                if call["function"]["name"] == "think":
                    arguments = call["function"]["arguments"]
                    thoughts.append(as_text(arguments.get("thought") if isinstance(arguments, dict) else arguments))
                elif pending_call is None:
                    pending_call = call
            if pending_call:
                thought = "\n\n".join(part for part in thoughts if part.strip())
                yield _assistant_turn(thought, translator.call(**pending_call["function"]))
                thoughts = []
        elif text.strip():
            yield {"role": role, "content": text}


def _answers_call(result: Message, call: Message) -> bool:
    """Return whether a tool's message is a call's result. Where either has no id, it is taken to be."""
    return "tool_call_id" not in result or "id" not in call or result["tool_call_id"] == call["id"]


def _assistant_turn(thought: str, block: str) -> Message:
    thought = thought.strip().removeprefix("THOUGHT:").strip()
    return {"role": "assistant", "content": f"THOUGHT: {thought}\n\n{block}" if thought else block}


def _issue_text(prompt: str) -> str:
    """Return the issue itself, where a known harness wrapped it in instructions, or else the whole prompt."""
    for opening, closing in _TASK_DELIMITERS:
        issue, closed, _ = prompt.partition(opening)[2].partition(closing)
        if closed:
            return issue.strip()
    return prompt.strip()


def _instance_in_name(path: Path) -> str | None:
    """Return the instance id in a file name such as `django__django-11099.traj`."""
    stem, suffix, _ = path.name.partition(".traj")
    match = _INSTANCE_ID.search(stem) if suffix else None
    return match[0] if match else None
