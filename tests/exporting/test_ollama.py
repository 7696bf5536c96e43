"""A real Ollama, on loopback, loads an export. These skip where it is not on PATH."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from exporting.test_gguf import save
from transformers import AutoTokenizer

import tiltyard
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.settings import RenderSettings

PARAMETERS = {"type": "object", "required": ["to"], "properties": {"to": {"type": "integer", "description": "End."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do it.", "parameters": PARAMETERS}}
    for name in ("add", "cut")
]
CALLS = [{"type": "function", "function": {"name": name, "arguments": {"to": 2}}} for name in ("add", "cut")]
ASK, SAY = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}
CALLING, RESULT = SAY | {"content": "", "tool_calls": CALLS}, {"role": "tool", "content": "3"}


def compact(text):
    return text.replace('": ', '":').replace(', "', ',"')


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A tiny model that has learnt one exchange by heart."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    folder, calling = tmp_path_factory.mktemp("ollama"), CALLING | {"tool_calls": CALLS[:1]}
    base = save(folder / "base", "qwen3")
    # So small a model knows only the very prompt that it saw, and Ollama writes the tools without spaces.
    shown = Renderer(AutoTokenizer.from_pretrained(base), RenderSettings(), uses_tools=True).prompt_text([ASK], TOOLS)
    words, _, tools = shown.partition("system\n")[2].partition("<|im_end|>")[0].partition("\n")
    menu = {"role": "system", "content": f"{words}\n{compact(tools)}"}
    rows = [{"messages": [menu, ASK, calling]}, {"messages": [{"role": "user", "content": "Hi"}, SAY]}]
    tiltyard.sft(base, rows, folder / "run", holdout=0, full=True, lr=3e-3, epochs=150)
    return tiltyard.export(folder / "run", folder / "export", gguf=True, drift=False).out


@pytest.fixture(scope="module")
def chat(exported):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    own = {"PATH": os.environ["PATH"], "HOME": str(exported.parent), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def call(route, **body):
        request = Request(f"http://{host}/api/{route}", json.dumps(body).encode() if body else None)
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=120))

    with subprocess.Popen(["ollama", "serve"], env=own) as server:
        try:
            ready = False
            while not ready and server.poll() is None:
                time.sleep(0.05)
                with suppress(OSError):
                    ready = call("version")
            subprocess.run(["ollama", "create", "mine", "-f", exported / "Modelfile"], env=own, check=True)
            options = {"temperature": 0, "num_predict": 80, "num_thread": 1}
            yield lambda messages, **more: call(
                "chat", model="mine", messages=messages, stream=False, options=options, **more
            )
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([ASK, SAY, ASK], None),
        ([{"role": "system", "content": "Be brief."}, ASK], TOOLS),
        ([ASK, CALLING, RESULT, RESULT], TOOLS),
        ([ASK, CALLING | {"content": "I will."}, RESULT, SAY, ASK], TOOLS),
    ],
    ids=range(4),
)
def test_ollama_renders_the_trained_template_but_for_the_spaces_in_json(exported, chat, messages, tools):
    theirs = chat(messages, tools=tools, _debug_render_only=True)["_debug_info"]["rendered_template"]
    ours = AutoTokenizer.from_pretrained(exported).apply_chat_template(
        messages, tools, tokenize=False, add_generation_prompt=True
    )
    assert compact(theirs) == compact(ours)


def test_ollama_gives_the_trained_answer_and_reads_its_call(chat):
    assert chat([{"role": "user", "content": "Hi"}])["message"]["content"] == SAY["content"]
    message = chat([ASK], tools=TOOLS)["message"]
    assert not message["content"]
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("add", {"to": 2})
