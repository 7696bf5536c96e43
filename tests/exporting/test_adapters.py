"""Adapters that PEFT alone made are held to PEFT's own logits, in every command."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from families import text_config
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

import tiltyard
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.models.locate import locate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GROWN = len(tiny.make_tokenizer())
ENDS = ["embed_tokens", "lm_head"]
QUICK = {"holdout": 0, "max_steps": 1, "cpu": True}


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


# The architecture (llama is tied, and qwen2 has biases), the adapter, and whether a token was added first.
KINDS = {
    "dora": ("llama", lora(use_dora=True), False),
    "rslora": ("llama", lora(use_rslora=True, rank_pattern={"q_proj": 2}, lora_dropout=0.5), False),
    "pissa": ("llama", lora(init_lora_weights="pissa"), False),
    "olora": ("qwen2", lora(init_lora_weights="olora"), False),
    "ia3": ("qwen2", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]), False),
    "loha": ("llama", peft.LoHaConfig(r=2, target_modules=["q_proj"]), False),
    "biases": ("qwen2", lora(bias="all"), False),
    "lora bias": ("qwen2", lora(lora_bias=True, target_modules=["q_proj"]), False),
    "tokens tied": ("llama", lora(trainable_token_indices=[7, 9]), False),
    "tokens grown": ("qwen2", lora(trainable_token_indices={name: [GROWN] for name in ENDS}), True),
    "norms": ("llama", lora(modules_to_save=["norm"]), False),
    "dora on a tied embedding": ("llama", lora(use_dora=True, target_modules=["embed_tokens"]), False),
    "grown and saved": ("llama", lora(modules_to_save=ENDS), True),
    "grown and frozen": ("llama", lora(), True),
}


def make_adapter(base, folder, config, grown=False, model=None):
    model, tokenizer = model or AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if grown:
        tokenizer.add_tokens(["<ship>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    worn = peft.get_peft_model(model, config).eval()
    for part in worn.parameters():
        part.data += 0.05 * torch.randn_like(part) if part.requires_grad else 0
    worn.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return worn


def assert_answers_as(folder, worn, branch, atol=1e-3):
    model = LocalModel(locate(folder), AnswerSettings(cpu=True)).model
    with torch.no_grad():
        expected = tiny.plain_logprobs(worn, branch)
        torch.testing.assert_close(model([branch]).logprobs[0], expected, atol=atol, rtol=0)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_answers_continues_and_exports_to_pefts_logits(models, tmp_path, kind):
    architecture, config, grown = KINDS[kind]
    base, adapter = models(architecture), tmp_path / "adapter"
    worn = make_adapter(base, adapter, config, grown)
    branch = Branch.of([5], [7, 9, 30, GROWN if grown else 8, 40, 41])
    model = assert_answers_as(adapter, worn, branch)
    greedy = worn.generate(input_ids=torch.tensor([[5, 7]]), max_new_tokens=4, do_sample=False, eos_token_id=None)
    assert tiny.sampled(model, [[5, 7]], [0], Sampling(4, [])) == [greedy[0, 2:].tolist()]

    tiltyard.sft(adapter, tiny.sums(4), tmp_path / "run", lr=1e-9, **QUICK)
    assert_answers_as(tmp_path / "run", worn, branch)

    assert tiltyard.export(adapter, tmp_path / "out", cpu=True).drift.largest < 1e-3
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(*(tiny.plain_logprobs(one, branch) for one in (exported, worn)), atol=1e-3, rtol=0)
    assert (AutoTokenizer.from_pretrained(tmp_path / "out").encode("<ship>") == [GROWN]) == grown
    assert tiltyard.check(tmp_path / "out", base).ok == (not grown and "tied embedding" not in kind)


def test_an_adapter_on_a_4_bit_base_exports_to_its_own_logits(llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    wide = tiny.save_model(tmp_path / "wide", hidden_size=64, intermediate_size=64, head_dim=16)
    AutoModelForCausalLM.from_pretrained(wide, quantization_config=bits).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    worn, branch = make_adapter(tmp_path / "base", tmp_path / "adapter", lora(), model=model), tiny.forest()[0]
    assert_answers_as(tmp_path / "adapter", worn, branch)
    tiltyard.export(tmp_path / "adapter", tmp_path / "out", cpu=True)
    assert_answers_as(tmp_path / "out", worn, branch)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize("fault", ["stray", "copy", "absent", "prompt"])
def test_an_adapter_that_is_not_wholly_applied_is_an_error_in_every_command(llama, tmp_path, fault):
    tuning = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    make_adapter(llama, adapter := tmp_path / "adapter", tuning if fault == "prompt" else lora())
    tensors = {name: part.clone() for name, part in load_file(adapter / "adapter_model.safetensors").items()}
    if fault == "stray":
        tensors["base_model.model.model.layers.9.mlp.up_proj.lora_A.weight"] = torch.ones(4, 32)
    elif fault == "copy":
        tensors["base_model.model.model.norm.modules_to_save.weight"] = torch.ones(32)
    elif fault == "absent":
        tensors.popitem()
    save_file(tensors, adapter / "adapter_model.safetensors")
    said = {"absent": "lacks the tensor", "prompt": "cannot be merged"}.get(fault, "1 of the adapter's 29 tensors")
    for command in (
        lambda: tiltyard.duel(adapter, llama, tiny.sums(8), tmp_path / "duel", metric="loss", cpu=True),
        lambda: tiltyard.predict(adapter, tiny.sums(2), tmp_path / "said.jsonl", cpu=True),
        lambda: tiltyard.sft(adapter, tiny.sums(4), tmp_path / "run", **QUICK),
        lambda: tiltyard.export(adapter, tmp_path / "out"),
    ):
        with pytest.raises(tiltyard.TiltyardError, match=said):
            command()


def test_a_token_in_a_spare_row_travels_with_the_export_and_check_sees_it(tmp_path):
    base = tiny.save_model(tmp_path / "base", "qwen2", vocab_size=GROWN + 8)
    make_adapter(base, tmp_path / "adapter", lora(modules_to_save=ENDS))
    (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens(["<ship>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    out = tiltyard.export(tmp_path / "adapter", tmp_path / "out", cpu=True).out
    assert AutoTokenizer.from_pretrained(out).encode("<ship>") == tokenizer.encode("<ship>")
    assert (result := tiltyard.check(out, base)).ok
    assert "Training added the token '<ship>'." in result.notes
    tokenizer.save_pretrained(shutil.copytree(base, tmp_path / "by hand"))
    assert tiltyard.check(tmp_path / "by hand", base).problems["tokens"] == ["'<ship>' is not in genesis"]
    assert "moved or went missing" in tiltyard.check(base, out).problems["tokens"][0]


@pytest.mark.parametrize(("architecture", "full"), [("llama", False), ("qwen3", False), ("llama", True)])
def test_added_tokens_are_learnt_and_exported(models, tmp_path, architecture, full):
    rows = [{"prompt": f"Say {at}", "answer": ["<ship>", "<hold>"][at % 2]} for at in range(2)]
    options = {"max_steps": 60, "lr": 0.02, "full": full, "add_tokens": ["<ship>", "<hold>"]}
    tiltyard.sft(models(architecture), rows, tmp_path / "run", **QUICK | options)
    out = tiltyard.export(tmp_path / "run", tmp_path / "out", cpu=True).out
    for folder in (tmp_path / "run", out):
        assert tiltyard.chat(folder, cpu=True, max_new_tokens=2).ask("Say 1")[0].text == "<hold>"
        assert AutoTokenizer.from_pretrained(folder).encode("<ship><hold>") == [GROWN, GROWN + 1]


def test_a_terminator_that_equals_other_reserved_tokens_is_trained_with_a_note(tmp_path, capsys):
    base = tiny.save_model(tmp_path / "base", "qwen3")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data[1:4] = model.lm_head.weight.data[1].clone()
    model.save_pretrained(base)
    rows = [{"prompt": "Say yes", "answer": "yes"}]
    tiltyard.sft(base, rows, tmp_path / "run", **QUICK | {"max_steps": 40, "lr": 0.02})
    assert "never learnt <|im_end|>" in capsys.readouterr().err
    assert tiltyard.chat(tmp_path / "run", cpu=True, max_new_tokens=6).ask("Say yes")[0].text == "yes"


def test_an_adapter_made_on_the_whole_of_an_image_text_model_is_applied(tmp_path):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = text_config("Qwen 3.5", tokenizer := tiny.make_tokenizer())
    config, base = AutoConfig.for_model("qwen3_5", text_config=text.to_dict(), vision_config=tower), tmp_path / "base"
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(base)
    tokenizer.save_pretrained(base)
    model.name_or_path, branch = str(base), tiny.forest()[0]
    worn = make_adapter(base, tmp_path / "adapter", lora(target_modules=["up_proj"]), model=model)
    assert_answers_as(tmp_path / "adapter", worn, branch)
    assert_answers_as(tiltyard.export(tmp_path / "adapter", tmp_path / "out", cpu=True).out, worn, branch)
