"""The tests that take `llama_cpp` run against the real llama-server, and skip where it is not on PATH."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import tiny
import torch
from families import FAMILIES
from gguf import GGUFReader, dequantize
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

import tiltyard

TEXT = "What's 12345 and 67?  The answer is naïve,\tDON'T\n\n  say 日本語 or 🙂 नमस्ते."
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
LONG = {"rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 256}
LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
LINEAR |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
TWO_ROPES = {"full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0}}
TWO_ROPES["sliding_attention"] = {"rope_type": "default", "rope_theta": 100.0}
SHORT = {"original_max_position_embeddings": 512, "tie_word_embeddings": True}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONG_ROPE |= {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0] * 4}
SHAPES = {
    "llama": ("llama", {"attention_bias": True}),
    "llama3": (
        "llama",
        {"rope_parameters": LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("sliding", {"sliding_window": 512}),
    "qwen2": ("qwen2", {"head_dim": 16, "rope_parameters": LONG | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"vocab_size": 352, "head_dim": 128}),
    "qwen3_moe": ("experts", {"norm_topk_prob": True}),
    "qwen3_5": ("hybrid", LINEAR),
    "qwen3_5_moe": ("hybrid_experts", LINEAR | tiny.EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma2": ("Gemma 2", {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("Gemma 3", {"query_pre_attn_scalar": 16, "rope_parameters": TWO_ROPES}),
    "phi3": ("Phi-3 and 4", {"head_dim": 16, "sliding_window": None}),
    "phi4_mini": ("Phi-3 and 4", {"head_dim": 16, "sliding_window": None, "rope_parameters": LONG_ROPE, **SHORT}),
    "smollm3": ("SmolLM3", {"head_dim": 16}),
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def save(folder, name, tokenizer=None):
    """Norms and biases start as constants, which would hide a wrong layout, so they are disturbed."""
    architecture, changes = SHAPES[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.ARCHITECTURES, "hybrid_experts", ("qwen3_5_moe_text", tiny.ARCHITECTURES["hybrid"][1]))
        if architecture in FAMILIES:
            kind, sizes = FAMILIES[architecture]
            patch.setitem(tiny.ARCHITECTURES, architecture, (kind, tiny.GROUPED | {"pad_token_id": 0} | sizes))
        tiny.save_model(folder, architecture, tokenizer or byte_level(), **(WIDE | changes))
    model = AutoModelForCausalLM.from_pretrained(folder)
    for part in (part for part in model.parameters() if part.ndim == 1):
        part.data += 0.2 * torch.randn_like(part)
    model.save_pretrained(folder)
    return folder


def byte_level(*steps, regex=True):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=regex)])
    core.decoder, marks = decoders.ByteLevel(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=marks, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([TEXT, tiny.CORPUS], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>", chat_template=tiny.CHATML)


def sentencepiece():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    marks = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator([tiny.CORPUS], trainers.BpeTrainer(special_tokens=marks, show_progress=False))
    learnt = json.loads(core.to_str())["model"]
    template = (
        "{{ bos_token }}{% for m in messages %}{{ '[' + m['role'] + '] ' + m['content'] + eos_token }}{% endfor %}"
    )
    merges = [tuple(pair) for pair in learnt["merges"]]
    return LlamaTokenizer(learnt["vocab"], merges, add_bos_token=True, chat_template=template)


@pytest.fixture
def llama_cpp():
    """Serves a GGUF file on loopback, as a function from a route and a request to the reply."""
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH")

    @contextmanager
    def serve(path):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def call(route, **body):
            request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)
            return json.load(build_opener(ProxyHandler({})).open(request, timeout=600))

        words = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "512"]
        with subprocess.Popen([*words, "--offline", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]) as server:
            try:
                ready = False
                while not ready:
                    assert server.poll() is None, "llama-server refused the file"
                    time.sleep(0.05)
                    with suppress(OSError):
                        ready = call("health")
                yield call
            finally:
                server.kill()

    return serve


def assert_same_tokens(call, folder, chat=CHAT):
    """Returns the prompt's tokens."""
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = call("apply-template", messages=chat)["prompt"]
    assert call("tokenize", content=text, add_special=True)["tokens"] == ids
    return ids


@pytest.mark.parametrize("name", SHAPES)
def test_llama_cpp_gives_transformers_tokens_and_greedy_answer(name, tmp_path, llama_cpp):
    result = tiltyard.export(save(tmp_path / "base", name), tmp_path / "out", gguf=True, drift=False)
    with llama_cpp(result.gguf) as call:
        prompt = assert_same_tokens(call, result.out)
        # Random tokens may end inside a character, which the server reports only with the next token.
        letters = "root ::= [a-z ]+"
        steps = call("completion", prompt=prompt, n_predict=6, temperature=0, n_probs=400, grammar=letters)
    # Only eager attention applies the cap that Gemma 2 was trained with.
    model = AutoModelForCausalLM.from_pretrained(result.out, attn_implementation="eager")
    steps = steps["completion_probabilities"]
    expected = model(torch.tensor([prompt + [step["id"] for step in steps]])).logits[0].log_softmax(-1)
    assert steps
    for step, logprobs in zip(steps, expected[len(prompt) - 1 :], strict=False):
        likeliest = step["top_logprobs"][:20]
        assert logprobs[likeliest[0]["id"]] > logprobs.max() - 0.05
        found = [one["logprob"] for one in likeliest]
        assert found == pytest.approx(logprobs[[one["id"] for one in likeliest]].tolist(), abs=0.05)


@pytest.mark.parametrize(
    ("make", "splitter"),
    [
        (lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)), "smollm"),
        (lambda: byte_level(pre_tokenizers.Split(Regex(WORDS), "isolated"), regex=False), "llama-bpe"),
        (lambda: byte_level(pre_tokenizers.Split(Regex(CASED), "removed", invert=True), regex=False), "gpt-4o"),
        (sentencepiece, "default"),
    ],
)
def test_llama_cpp_splits_text_as_each_kind_of_tokenizer_does(make, splitter, tmp_path, llama_cpp):
    result = tiltyard.export(save(tmp_path / "base", "llama", make()), tmp_path / "out", gguf=True, drift=False)
    assert GGUFReader(result.gguf).fields["tokenizer.ggml.pre"].contents() == splitter
    with llama_cpp(result.gguf) as call:
        # The export warns of the last word, which has combining marks.
        unmarked = [{"role": "user", "content": TEXT.rpartition(" ")[0]}]
        assert_same_tokens(call, result.out, unmarked if splitter == "gpt-4o" else CHAT)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3"])
def test_transformers_reads_the_same_weights_back(name, tmp_path):
    result = tiltyard.export(save(tmp_path / "base", name), tmp_path / "out", gguf=True, drift=False)
    back = AutoModelForCausalLM.from_pretrained(result.out, gguf_file=result.gguf.name, dtype=torch.float32)
    own = AutoModelForCausalLM.from_pretrained(result.out)
    torch.testing.assert_close(back.state_dict(), own.state_dict(), atol=1e-3, rtol=0)


def test_both_types_lie_side_by_side_until_the_model_changes(tmp_path, cli):
    base, out = save(tmp_path / "base", "llama"), tmp_path / "out"
    for flags in (["--gguf"], ["--gguf-type", "q8_0"]):
        assert cli("export", "--adapter", base, "--out", out, "--no-drift", *flags)[0] == 0
    half, eighth = (GGUFReader(out / f"model-{kind}.gguf").tensors for kind in ("F16", "Q8_0"))
    assert {tensor.tensor_type.name for tensor in eighth} == {"F32", "Q8_0"}
    for one, other in zip(half, eighth, strict=True):
        assert abs(dequantize(other.data, other.tensor_type) - one.data).max() <= abs(one.data).max() / 200
    assert (out / "Modelfile").read_text().startswith("FROM ./model-Q8_0.gguf\n")
    assert tiltyard.check(out, base).ok
    tiltyard.export(save(tmp_path / "other", "qwen3"), out, overwrite=True, drift=False)
    assert not [*out.glob("*.gguf"), *out.glob("Modelfile")]


def test_the_trained_template_and_stop_tokens_are_served(tmp_path):
    """The turn ends with another token than EOS, and the system prompt looks like a Go template."""
    base, system = save(tmp_path / "base", "llama"), 'Say """{{ .Prompt }}"""'
    tiltyard.sft(base, tiny.sums(), tmp_path / "run", max_steps=1, holdout=0, system=system)
    result = tiltyard.export(tmp_path / "run", tmp_path / "out", gguf=True, drift=False)
    fields = {name: field.contents() for name, field in GGUFReader(result.gguf).fields.items()}
    assert fields["tokenizer.chat_template"] == (tmp_path / "run/chat_template.jinja").read_text()
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (0, 2)
    _, template, *parameters = (result.out / "Modelfile").read_text().splitlines()
    assert json.dumps(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n") in template
    assert template.count('"""') == 2
    assert parameters[:2] == ['PARAMETER stop "<|im_end|>"', 'PARAMETER stop "<|endoftext|>"']


@pytest.mark.parametrize(("template", "added"), [("{{ bos_token }}" + tiny.CHATML, True), (tiny.CHATML, False)])
def test_a_server_adds_bos_only_if_training_had_one(template, added, tmp_path):
    base = tiny.save_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(template, bos=True))
    result = tiltyard.export(base, tmp_path / "out", gguf=True, drift=False)
    assert GGUFReader(result.gguf).fields["tokenizer.ggml.add_bos_token"].contents() == added
    assert "<s>" not in (result.out / "Modelfile").read_text()


def test_what_llama_cpp_would_get_wrong_is_refused(models, tmp_path):
    odd = save(tmp_path / "odd", "llama", byte_level(pre_tokenizers.Punctuation()))
    for model, reason in [(models("gpt2"), "is gpt2"), (models("experts"), "not normalised"), (odd, "splits text")]:
        with pytest.raises(tiltyard.TiltyardError, match=reason):
            tiltyard.export(model, tmp_path / "out", gguf=True, drift=False)
        assert not list((tmp_path / "out").glob("[!.]*"))
