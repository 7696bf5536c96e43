import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
import torch
import trajectories
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tiltyard import TiltyardError, agent
from tiltyard.agent.turns.context_window import opens_reasoning
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings, RenderSettings

pytestmark = pytest.mark.usefixtures("no_charts")
SCRIPT = Path(__file__).parents[2] / "examples/agent_pipeline.sh"
# Like genesis's, it opens the think tag itself, and strips reasoning from every turn.
THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'].split('</think>')[-1].lstrip() }}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)


def agent_tokenizer(template):
    """One that has seen the trajectories, so that rows are short."""
    return tiny.make_tokenizer(template, corpus=json.dumps(trajectories.trajectory(1)).replace("\\n", "\n"))


@pytest.fixture(scope="module")
def genesis(tmp_path_factory):
    """The competition's architecture, tiny: experts, linear attention and a vision tower, in bf16 shards."""
    folder, tokenizer = tmp_path_factory.mktemp("genesis"), agent_tokenizer(THINKING)
    text = tiny.GROUPED | tiny.EXPERTS | tiny.LINEAR | {"layer_types": ["linear_attention", "full_attention"]}
    text |= {
        "vocab_size": len(tokenizer),
        "shared_expert_intermediate_size": 16,
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config=vision | {"num_position_embeddings": 4}
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder, max_shard_size="40KB")
    tokenizer.save_pretrained(folder)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "vocab.json"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory, genesis, data):
    """A workspace under the competition's rules, with the lock at the tiny sizes, after sft and export."""
    workspace = tmp_path_factory.mktemp("competition")
    lock = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe", "num_experts": 4}
    own = {"extends": "albedo", "genesis": str(genesis), "submission": {"lock": lock}}
    (workspace / "profile.yaml").write_text(json.dumps(own))
    agent.pack(workspace=workspace, dataset_root=data, max_examples=8)
    agent.sft(workspace=workspace, max_steps=2, batch_size=2, lr=1e-2, warmup=0, holdout=0)
    agent.export(workspace=workspace)
    return workspace


def tensors(folder):
    return {name: (file.name, part) for file in folder.glob("*.safetensors") for name, part in load_file(file).items()}


def test_an_export_of_the_genesis_architecture_passes_the_competitions_check(cli, exported, genesis):
    folder = exported / "exports/sft"
    before, after = tensors(genesis), tensors(folder)
    assert {name: file for name, (file, _) in after.items()} == {name: file for name, (file, _) in before.items()}
    changed = {name for name in before if not before[name][1].equal(after[name][1])}
    assert all(any(part in name for name in changed) for part in ("linear_attn", "self_attn", "shared_expert"))
    assert any("visual" in name for name in before) and not any("visual" in name for name in changed)
    assert {path.name for path in genesis.iterdir()} - {path.name for path in folder.iterdir()} == {"vocab.json"}
    code, out, _ = cli("agent", "check", "--path", folder, "--workspace", exported, "--json")
    assert (code, json.loads(out)["unchanged_share"]) == (0, pytest.approx(1 - len(changed) / len(before)))
    assert agent.export(workspace=exported, drift=False).out == folder
    assert agent.check(folder, workspace=exported).ok
    locked = agent.check(folder, profile="albedo", genesis=genesis).problems
    assert "hidden_size is 32, and is locked at 2048" in locked["architecture"]


def test_an_export_never_gets_a_chat_template_that_it_was_not_trained_with(exported, tmp_path):
    adapter = shutil.copytree(exported / "adapters/sft", tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text(tiny.CHATML)
    with pytest.raises(TiltyardError, match=r"Training changed chat_template\.jinja"):
        agent.export(workspace=exported, adapter=adapter, out_dir=tmp_path / "out", drift=False)
    assert (tmp_path / "out/chat_template.jinja").read_text() == tiny.CHATML


def test_an_export_that_only_gained_a_stop_token_keeps_to_the_profile(exported, tmp_path):
    adapter = shutil.copytree(exported / "adapters/sft", tmp_path / "adapter")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1, 2]}))
    agent.export(workspace=exported, adapter=adapter, out_dir=tmp_path / "out", drift=False)
    assert agent.check(tmp_path / "out", workspace=exported).ok


def with_json(name, **changes):
    return lambda folder, _: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def in_fp32(folder, _):
    file = sorted(folder.glob("*.safetensors"))[0]
    save_file({name: part.float() for name, part in load_file(file).items()}, file)


def as_genesis(folder, genesis):
    for file in genesis.glob("*.safetensors"):
        shutil.copy(file, folder)


@pytest.mark.parametrize(
    ("damage", "failed"),
    [
        (lambda folder, _: (folder / "modeling.py").touch(), {"file_manifest"}),
        (lambda folder, _: (folder / "preprocessor_config.json").unlink(), {"file_manifest", "metadata_hashes"}),
        (with_json("generation_config.json", top_k=3), {"metadata_hashes"}),
        (with_json("config.json", auto_map={}), {"metadata_hashes", "architecture"}),
        (with_json("config.json", num_experts=5), {"metadata_hashes", "architecture"}),
        (with_json("model.safetensors.index.json", note="x"), {"safetensors_index"}),
        (lambda folder, _: (folder / "model.safetensors.index.json").unlink(), {"safetensors_index"}),
        (in_fp32, {"weight_dtype", "tensors", "unchanged_tensors"}),
        (as_genesis, {"unchanged_tensors"}),
    ],
)
def test_check_names_each_broken_upload_rule(cli, exported, genesis, tmp_path, damage, failed):
    damage(shutil.copytree(exported / "exports/sft", tmp_path / "copy"), genesis)
    code, out, _ = cli("agent", "check", "--path", tmp_path / "copy", "--workspace", exported, "--json")
    assert (code, {name for name, found in json.loads(out)["problems"].items() if found}) == (1, failed)


@pytest.mark.parametrize("template", [tiny.CHATML, THINKING])
def test_reasoning_is_trained_once_whatever_the_template_and_holdout_is_by_instance(
    space, tmp_path, monkeypatch, template
):
    tokenizer, given = agent_tokenizer(template), {}
    monkeypatch.setattr("tiltyard.agent.training.fit", lambda job: given.update(job.settings))
    pack = agent.chain_gold(max_groups=5, n_salts=1, **space).out
    agent.sft(model=tiny.save_model(tmp_path / "model", tokenizer=tokenizer), pack=pack, holdout=12, **space)
    renderer = Renderer(tokenizer, RenderSettings())
    for row in read_rows(given["data"], ReadSettings(), ReadReport()):
        (branch,) = renderer.branches(row)
        assert renderer.detokenize(branch.ids).count("<think>") == 1
        assert (
            "<think>\n" * opens_reasoning(renderer) + renderer.detokenize(branch.ids[branch.trained])
            == row.answer + "<|im_end|>"
        )
    trained, held = ({row["prompt"][1]["content"][:16] for row in given[name]} for name in ("data", "eval_data"))
    assert (len(trained | held), trained & held, bool(held)) == (5, set(), True)


def test_a_smoke_test_gives_way_to_a_real_run_and_never_replaces_one(run, llama, space):
    assert "sft-64-smoke.jsonl" in run("pack", "--smoke")[1]
    assert json.loads(run("sft", "--model", llama, "--smoke", "--json")[1])["steps"] == 2
    assert run("sft", "--model", llama, "--max-steps", 1, "--batch-size", 1, "--holdout", 0)[0] == 0
    code, _, err = run("sft", "--model", llama, "--smoke")
    assert (code, "holds a real run" in err) == (1, True)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_example_script_runs_all_fifteen_commands(cli, tmp_path):
    """The script's commands are recorded by a stand-in, then run here, which saves importing torch for each."""
    model = tiny.save_model(tmp_path / "model", tokenizer=agent_tokenizer(tiny.CHATML))
    traces, workspace = trajectories.write_trajectories(tmp_path / "traces", 60), tmp_path / "space"
    (tmp_path / "tiltyard").write_text('#!/bin/sh\nprintf "%s\\t" "$@"; echo\n')
    (tmp_path / "tiltyard").chmod(0o755)
    own = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "MODEL": str(model),
        "SMOKE": "1",
        "WINDOW": "1536",
        "TURN": "4",
    }
    listed = subprocess.run(["bash", SCRIPT, traces, workspace], env=own, capture_output=True, text=True, check=True)
    commands = [line.rstrip("\t").split("\t") for line in listed.stdout.splitlines()]
    assert {words[1].replace("-", "_") for words in commands} == {"import", *agent.__all__} - {
        "import_traces",
        "Repair",
    }
    for words in commands:
        code, _, err = cli(*words)
        assert code == (2 if words[1] in ("policy", "chain", "duel") else 0), (words, err)
    starts = {
        stage: read_record(workspace / f"adapters/{stage}/run.json")["settings"]["model"] for stage in ("rl", "dpo")
    }
    assert (starts["rl"]["name"], starts["dpo"]) == (str(workspace / "exports/sft"), str(workspace / "exports/rl"))
    assert [row["reward"] for row in read_log(workspace / "adapters/rl/metrics.jsonl")] == [-1, -1]  # All are cut off.


def test_a_refused_smoke_test_does_not_condemn_the_folder(run, llama, tmp_path):
    mine = shutil.copytree(llama, tmp_path / "mine")
    run("pack", "--smoke")
    assert [run("sft", "--model", llama, "--smoke", "--out-dir", mine)[0] for _ in range(2)] == [1, 1]
    assert (mine / "model.safetensors").exists()
