"""No model is given kernels from the Hub, which transformers would fetch on a GPU."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from families import save_family
from generation.test_labels import encoder, tickets
from transformers import AutoModelForCausalLM
from transformers.utils import is_kernels_available

import tiltyard
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import load_model
from tiltyard.models.locate import locate
from tiltyard.models.settings import LoadSettings

QUICK = {"holdout": 0, "max_steps": 1, "cpu": True}


@pytest.fixture
def kernel_requests(monkeypatch):
    """The models whose layers transformers would have replaced, as they loaded or at a `train()` or an `eval()`."""
    requests = []

    def kernelize(model, *_, **__):
        requests.append(type(model).__name__)

    monkeypatch.setattr("transformers.modeling_utils.kernelize", kernelize)
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
    return requests


@pytest.mark.skipif(not is_kernels_available(), reason="transformers cannot use this version of kernels")
def test_a_request_for_kernels_is_seen(llama, kernel_requests):
    AutoModelForCausalLM.from_pretrained(llama, use_kernels=True)
    assert kernel_requests == ["LlamaForCausalLM"]


def test_no_command_asks_for_kernels(llama, models, tmp_path, kernel_requests):
    rows = tiny.sums(4)
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in rows]
    adapter = tiltyard.distill(models("qwen2"), llama, rows, tmp_path / "taught", loss="forward-kl", **QUICK).out
    assert tiltyard.export(adapter, tmp_path / "export").drift
    reward = tiltyard.reward(llama, pairs, tmp_path / "reward", **QUICK).out
    tiltyard.duel(adapter, llama, rows, tmp_path / "duel", metric=f"reward:{reward}", max_new_tokens=1)
    tiltyard.sft(encoder(tmp_path / "bert"), tickets(6), tmp_path / "classifier", **QUICK)
    save_family("Ministral 3", tmp_path / "viewer")
    load_model(locate(tmp_path / "viewer"), LoadSettings(), choose_hardware(cpu=True), images=True).train()
    tiltyard.load(llama).train().eval()
    assert kernel_requests == []


def test_no_other_module_builds_a_model():
    """Tokenizers, configs, processors and adapters have methods of the same names."""
    package = Path(tiltyard.__file__).parent
    builders = set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            builds = isinstance(node, ast.Attribute) and node.attr in ("from_pretrained", "from_config", "_from_config")
            if builds and not re.fullmatch(r"\w*([Tt]okenizer\w*|Config|PeftModel)", ast.unparse(node.value)):
                builders.add(path.relative_to(package).as_posix())
    # The second loads only processors. The third is a model's own class, which the first builds.
    assert builders == {"models/stock.py", "models/vision.py", "models/modeling_bi_encoder.py"}


@pytest.mark.parametrize(
    ("asked", "used"), [("flash_attention_2", "sdpa"), ("kernels-community/flash-attn2", "sdpa"), ("eager", "eager")]
)
def test_a_config_cannot_name_kernels(tmp_path, monkeypatch, asked, used):
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", None)  # It would fetch them.
    path = tiny.save_model(tmp_path, "experts") / "config.json"
    named = {"attn_implementation": asked, "experts_implementation": "sonicmoe"}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    network = load_model(locate(tmp_path), LoadSettings(), choose_hardware(cpu=True))
    assert network.config._attn_implementation == used
    assert network.config._experts_implementation != "sonicmoe"


def test_training_an_adapter_asks_the_hub_for_no_kernel(llama):
    """bitsandbytes would, as PEFT imports it on a processor with bf16 instructions."""
    pytest.importorskip("bitsandbytes")
    script = f"""
import kernels, sys, tiltyard
kernels.get_kernel = lambda *_, **__: print("fetched")
tiltyard.load({str(llama)!r})
print("bitsandbytes" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split() == ["True"]
