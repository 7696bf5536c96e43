import json
import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tiltyard

IDS = torch.arange(5, 25)[None]


def save_adapter(base, folder, **options):
    """An adapter made by PEFT alone. Returns the model that wears it."""
    config = LoraConfig(**({"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options))
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
    for part in model.parameters():
        if part.requires_grad:
            torch.nn.init.normal_(part, std=0.1)
    model.save_pretrained(folder)
    return model


def assert_exports_the_adapter(base, tmp_path, **options):
    adapted = save_adapter(base, tmp_path / "adapter", **options)
    result = tiltyard.export(tmp_path / "adapter", tmp_path / "out", cpu=True)
    assert result.applied == len(load_file(tmp_path / "adapter/adapter_model.safetensors"))
    assert result.drift.largest < 1e-3
    merged, plain = (AutoModelForCausalLM.from_pretrained(folder)(IDS).logits for folder in (tmp_path / "out", base))
    torch.testing.assert_close(merged, adapted(IDS).logits, atol=1e-3, rtol=1e-3)
    assert (merged - plain).abs().max() > 0.05


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "experts", "hybrid"])
def test_the_merged_model_is_the_adapter(tmp_path, architecture):
    base = tiny.save_model(tmp_path / "base", architecture, shard="40KB")
    assert_exports_the_adapter(base, tmp_path, use_rslora=True)
    assert tiltyard.check(tmp_path / "out", base).ok
    for name in ("config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


def test_a_merge_into_bf16_adds_in_fp32_rounds_once_and_reports_its_drift(tmp_path):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    expected = save_adapter(base, tmp_path / "adapter").merge_and_unload().to(torch.bfloat16).state_dict()
    drift = tiltyard.export(tmp_path / "adapter", tmp_path / "out", cpu=True).drift
    found = tiny.weights(tmp_path / "out")
    torch.testing.assert_close(found, {name: expected[name] for name in tiny.weights(base)}, atol=0, rtol=0)
    assert 1e-4 < drift.mean < drift.largest < 0.5


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}])
def test_tied_weights_that_were_trained_apart_are_both_kept(llama, tmp_path, options):
    assert_exports_the_adapter(llama, tmp_path, **options)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False


def test_experts_fused_in_memory_reach_their_separate_tensors_on_disk(models, tmp_path):
    base = models("experts")
    fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    assert_exports_the_adapter(base, tmp_path, target_modules=[], target_parameters=fused)
    before, after = tiny.weights(base), tiny.weights(tmp_path / "out")
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if ".experts." in name}
    assert len(changed) == 2 * 4 * 3


def test_a_tensor_that_cannot_be_applied_fails_the_export(llama, tmp_path):
    save_adapter(llama, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    stray = {"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(4, 32)}
    save_file({name: part.clone() for name, part in load_file(file).items()} | stray, file)
    with pytest.raises(tiltyard.TiltyardError, match=r"1 of the adapter's 29 tensors.*layers\.9"):
        tiltyard.export(tmp_path / "adapter", tmp_path / "out")
    assert not (tmp_path / "out/config.json").exists()


def test_a_full_model_is_exported_in_genesiss_dtype_and_nothing_is_overwritten(llama, tmp_path):
    genesis = tiny.save_model(tmp_path / "genesis", dtype=torch.bfloat16, seed=1)
    tiltyard.export(llama, tmp_path / "out", genesis=genesis)
    assert tiltyard.check(tmp_path / "out", genesis).ok
    rounded = {name: part.bfloat16() for name, part in tiny.weights(llama).items()}
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), rounded, atol=0, rtol=0)
    with pytest.raises(tiltyard.TiltyardError, match="--overwrite"):
        tiltyard.export(genesis, tmp_path / "out")


def edit_norm(change):
    def edit(folder):
        tensors = {name: part.clone() for name, part in tiny.weights(folder).items()}
        norm = change(tensors.pop("model.norm.weight"))
        save_file(tensors | ({} if norm is None else {"model.norm.weight": norm}), folder / "model.safetensors")

    return edit


def edit_text(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "failed"),
    [
        (edit_text("chat_template.jinja", "assistant", "bot"), {"metadata"}),
        (edit_text("config.json", '"silu"', '"gelu"'), {"metadata", "architecture"}),
        (edit_norm(lambda norm: None), {"tensors"}),
        (edit_norm(lambda norm: norm[1:]), {"tensors"}),
        (edit_norm(lambda norm: norm.half()), {"tensors"}),
        (edit_norm(lambda norm: norm * torch.nan), {"finite"}),
        (lambda folder: (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}'), {"index"}),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), {"tensors", "index", "finite"}),
    ],
)
def test_check_names_each_kind_of_damage(llama, tmp_path, damage, failed):
    damage(shutil.copytree(llama, tmp_path / "copy"))
    result = tiltyard.check(tmp_path / "copy", llama)
    assert (result.ok, {name for name, problems in result.problems.items() if problems}) == (False, failed)
