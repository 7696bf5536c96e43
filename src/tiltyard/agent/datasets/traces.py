"""Read mini-swe-agent files, SWE-agent files and OpenAI-style tool-call logs as conversations of bash blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.protocol import observation, opening_length
from tiltyard.agent.turns.submit import instructions, usual_contract
from tiltyard.agent.turns.templates import SYSTEM
from tiltyard.agent.turns.tool_calls import ToolCallTranslator
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest
from tiltyard.data.dropped import Dropped
from tiltyard.data.files.json_files import read_json
from tiltyard.data.files.records import Record, clear_errors, column_key, open_text
from tiltyard.data.messages import BadRow, as_text, conversation
from tiltyard.data.rows import Message

_TALK = ("history", "messages", "conversations", "conversation", "trajectory")
_TASK_BETWEEN = (
    ("<pr_description>", "</pr_description>"),
    ("<issue_description>", "</issue_description>"),
    ("ISSUE:\n", "\nINSTRUCTIONS:"),
)


@dataclass
class Trace:
    instance_id: str
    messages: list[Message]
    language: str


def read_traces(path: Path, dropped: Dropped) -> Iterator[Record]:
    try:
        with clear_errors(path), open_text(path) as file:
            records = read_json(file, str(path), (*_TALK, "instance_id", "role"), dropped)
            first = next(records, Record(str(path), {}, "the file is empty."))
            if "role" not in first.fields:
                yield from chain([first], records)
                return
            turns = [first, *records]  # The file is one conversation.
            whole = Record(str(path), {"messages": [turn.fields for turn in turns]})
            yield next((turn for turn in turns if turn.fault), whole)
    except (OSError, EOFError, ValueError) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Save or fetch it again.") from error


def to_trace(record: Record, path: Path, profile: Profile, brief: bool, dropped: Dropped) -> Trace:
    if record.fault:
        raise BadRow(record.fault)
    cells = {column_key(name): value for name, value in record.fields.items()}
    talk = next((name for name in _TALK if cells.get(name)), None)
    if not talk:
        raise BadRow("this is no trajectory: it has neither `messages` nor `history`.")
    translator, turns = ToolCallTranslator(usual_contract(profile).command), cells[talk]
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        turns = [turn for turn in turns if not turn.get("is_demo") and turn.get("role") != "exit"]
        if any("action" in turn for turn in turns):
            head = opening_length(turns)
            turns = [one for at, turn in enumerate(turns) for one in _from_swe_agent(turn, translator, at > head)]
    original = conversation(turns, dropped, record.where)
    for loss in _losses(original):
        dropped.note(loss, record.where)
    messages = list(_from_calls(original, translator))
    size = opening_length(messages)
    asked = [message["content"] for message in messages[:size] if message["role"] == "user"]
    if not asked:
        raise BadRow("no user message states a task before the agent's first turn.")
    if brief:
        task = f"{_task(asked[-1])}\n\n{instructions(usual_contract(profile))}"
        messages[:size] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    elif talk == "history" or any("tool_calls" in message for message in original):
        # The recorded prompt describes tools that the converted turns no longer call.
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([*system, SYSTEM])})
    in_name = re.search(r"[A-Za-z][\w.-]*__[\w.-]+", path.name.partition(".traj")[0]) if ".traj" in path.name else None
    name = cells.get("instance_id") or (in_name[0] if in_name else f"task-{digest(_task(asked[-1]).split())}")
    return Trace(as_text(name).strip(), messages, as_text(cells.get("language")).lower() or "python")


def _from_swe_agent(turn: dict[str, Any], translator: ToolCallTranslator, observed: bool) -> Iterator[Message]:
    if turn.get("role") == "assistant" and turn.get("action"):
        yield _turn(as_text(turn.get("thought")), translator.action(as_text(turn["action"])))
        return
    for message in conversation([turn]):
        if observed and message["role"] != "assistant":
            body = message["content"].replace("\r\n", "\n").removeprefix("OBSERVATION:\n")
            message = {"role": "user", "content": observation("swe_agent", body)}
        yield message


def _losses(messages: list[Message]) -> Iterator[str]:
    """What the layout of one bash block a turn has no place for."""
    for message in messages:
        calls = [call for call in message.get("tool_calls", ()) if call["function"]["name"] != "think"]
        if len(calls) > 1:
            yield "a turn keeps only its first tool call, and that call's result."
        if "reasoning_content" in message and "tool_calls" not in message:
            yield "reasoning is kept only where its turn calls a tool."
        if message.get("weight") == 0:
            yield "a mask is not kept, so a masked turn may be trained."


def _from_calls(messages: list[Message], translator: ToolCallTranslator) -> Iterator[Message]:
    """A turn keeps its first call and that call's result. A `think` call joins the next turn's thought."""
    thoughts: list[str] = []
    awaited: Message | None = None
    for message in messages:
        role, text = message["role"], message["content"].replace("```mswea_bash_command", "```bash")
        if role == "tool":
            if awaited and message.get("tool_call_id", awaited.get("id")) == awaited.get(
                "id", message.get("tool_call_id")
            ):
                awaited = None
                yield {"role": "user", "content": text if text.strip() else "(no output)"}
        elif role == "assistant" and (calls := message.get("tool_calls")):
            awaited = next((call for call in calls if call["function"]["name"] != "think"), None)
            notes = [call["function"]["arguments"] for call in calls if call["function"]["name"] == "think"]
            thoughts += [message.get("reasoning_content", ""), text]
            thoughts += [as_text(note.get("thought") if isinstance(note, dict) else note) for note in notes]
            if awaited:
                yield _turn("\n\n".join(filter(str.strip, thoughts)), translator.call(**awaited["function"]))
                thoughts = []
        elif text.strip():
            yield {"role": role, "content": text}


def _turn(thought: str, block: str) -> Message:
    thought = thought.strip().removeprefix("THOUGHT:").strip()
    return {"role": "assistant", "content": f"THOUGHT: {thought}\n\n{block}" if thought else block}


def _task(text: str) -> str:
    """The issue itself, where a known harness wrapped it in instructions."""
    for opening, closing in _TASK_BETWEEN:
        inside, closed, _ = text.partition(opening)[2].partition(closing)
        if closed:
            return inside.strip()
    return text.strip()
