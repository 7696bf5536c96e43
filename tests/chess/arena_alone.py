"""Load entries as the challenge's arena does, with no Tiltyard to import, and print each one's greedy moves.

Usage: python arena_alone.py HISTORIES_AS_JSON FOLDER...
"""

import json
import re
import sys

sys.modules["tiltyard"] = None

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def greedy(model, tokenizer, history):
    prompt = f"{tokenizer.bos_token} {history}" if history else tokenizer.bos_token
    ids = tokenizer(prompt, return_tensors="pt", truncation=True, max_length=model.config.n_ctx - 20)["input_ids"]
    start = ids.shape[1]
    for _ in range(20):
        token = model(input_ids=ids).logits[:, -1].argmax(-1, keepdim=True)
        if (text := tokenizer.decode(token[0])).isspace() or text == tokenizer.eos_token:
            break
        ids = torch.cat([ids, token], 1)
    found = re.search(
        r"([a-h][1-8]).*?([a-h][1-8])(.{0,3})", tokenizer.decode(ids[0, start:], skip_special_tokens=True)
    )
    return found and found[1] + found[2] + "".join(re.findall("[qrbn]", found[3].lower())[:1])


results = []
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, local_files_only=True)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, device_map="auto")
    with torch.no_grad():
        moves = [greedy(model.eval(), tokenizer, history) for history in json.loads(sys.argv[1])]
    results.append({"parameters": sum(part.numel() for part in model.parameters()), "moves": moves})
print(json.dumps(results))
