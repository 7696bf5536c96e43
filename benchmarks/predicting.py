"""Time whole `predict` commands: behind a long system prompt, and to the first token.

python benchmarks/predicting.py GSM8K.jsonl [ROUNDS]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype="float32")
chat = [dict(role="user", content="Where is my card?")]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))
"""


def timed(*command):
    began = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - began


def predict(prompts, tokens, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch) / "rows.jsonl").write_text(
            "".join(json.dumps({"prompt": one}) + "\n" for one in prompts)
        )
        given = [
            "--model",
            MODEL,
            "--data",
            data,
            "--out",
            Path(scratch) / "said.jsonl",
            "--max-new-tokens",
            str(tokens),
        ]
        return timed("-m", "tiltyard", "predict", *given, *flags)


def report(name, pairs):
    ratios, times = sorted(ours / other for ours, other in pairs), [median(side) for side in zip(*pairs, strict=True)]
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{name}: {times[0]:.1f} s against {times[1]:.1f} s, {median(ratios):.2f} times ({spread})", flush=True)


def main(source, rounds="3"):
    asked = [json.loads(line)["question"] for line in Path(source).read_text().splitlines()]
    tokenizer, short = AutoTokenizer.from_pretrained(MODEL), [" ".join(one.split()[:12]) for one in asked[:400]]
    system, each = tokenizer.decode(tokenizer.encode("\n".join(asked[400:440]))[:600]), range(int(rounds))
    predict(["Warm the caches."], 1)
    report("first token, and a script's", [(predict(["Where is my card?"], 1), timed("-c", SCRIPT)) for _ in each])
    report(
        "400 rows with a prompt, and without",
        [(predict(short, 8, "--system", system), predict(short, 8)) for _ in each],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
