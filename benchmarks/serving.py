"""Compare a served GGUF export with transformers on the same export: prompt tokens, and greedy answers."""

import json
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from cyclopts import run
from transformers import AutoModelForCausalLM, AutoTokenizer

CHATS = [
    [("user", "What is the capital of Portugal?")],
    [("user", "Write a Python function that doubles a number.")],
    [("user", "Tom has 1250 apples and sells 375. How many are left?")],
    [("system", "Answer in one word."), ("user", "What colour is snow?")],
    [("user", "My name is Zoë."), ("assistant", "Hello, Zoë!"), ("user", "What is my name?")],
    [("user", "Translate to English: 猫が好きです 🙂")],
    [("user", "Name three rivers.\n\n  1.")],
    [("user", "Say hello.")],
]


def _post(url: str, **body: Any) -> Any:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def main(export: Path, *, llama_cpp: tuple[str, ...] = (), ollama: str | None = None, tokens: int = 32) -> None:
    """`llama_cpp` holds llama-server addresses. `ollama` is that of a server where the model has the folder's name."""
    tokenizer = AutoTokenizer.from_pretrained(export)
    model = AutoModelForCausalLM.from_pretrained(export, dtype="float32")
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = prompt["input_ids"][0].tolist()
        written = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, len(ids) :]
        answer = tokenizer.decode(written, skip_special_tokens=True)
        found: dict[str, Any] = {"answer": answer, "stopped": len(written) < tokens}
        for url in llama_cpp:
            text = _post(f"{url}/apply-template", messages=messages)["prompt"]
            served = _post(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=tokens)
            found[url] = {
                "same_tokens": _post(f"{url}/tokenize", content=text, add_special=True)["tokens"] == ids,
                "same_answer": served["choices"][0]["message"]["content"] == answer,
            }
        if ollama:
            options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
            served = _post(f"{ollama}/api/chat", model=export.name, messages=messages, stream=False, options=options)
            found[ollama] = {
                "same_token_count": served["prompt_eval_count"] == len(ids),
                "same_answer": served["message"]["content"] == answer,
            }
        print(json.dumps(found, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    run(main)
