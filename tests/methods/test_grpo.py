import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

import tiltyard
from tiltyard import TiltyardError
from tiltyard.contestants.contestant import Answer
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Episode
from tiltyard.methods.rl.config import load_config
from tiltyard.methods.rl.providers import load_prompts
from tiltyard.methods.rl.rewards import Rewards

pytestmark = pytest.mark.usefixtures("no_charts")
EXAMPLES = Path(__file__).parents[2] / "examples/grpo"
LEAST = {"model": {"name": "m"}, "trainer": {"output_dir": "o"}}


def rewards_of(texts, answer="12", **section):
    rewards = Rewards(load_config(LEAST | {"rewards": section, "generation": {"max_completion_length": 50}}), Path())
    row = Row("row 1", [{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}], fields={"n": 3})
    answers = [Answer(0, text, branch=Branch.of([0], list(text.encode()))) for text in texts]
    return rewards([Episode(0, row, [answer]) for answer in answers], 0).tolist()


def test_a_config_in_the_older_trainers_words_runs(llama, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums())
    (tmp_path / "lab.yaml").write_text(
        f"model: {{name: {llama}, use_lora_adapters: true, lora_r: 4, lora_dropout: 0.1}}\n"
        "trainer:\n  output_dir: out\n  learning_rate: 1e-3\n  max_steps: '5'\n  optimizer: adamw_fused\n"
        "  lr_scheduler_type: cosine_decay\n  warmup_steps: 2\n  save_steps: 1\n  save_total_limit: 2\n"
        "  permanent_checkpoint_steps: 2\n  sanity_log_examples: 3\n  sanity_log_max_chars: 6\n  logging_steps: 2\n"
        "data: {provider: rows.jsonl, max_samples: 20}\ngeneration: {max_completion_length: 6}\n"
        "auth: {hf_api_key: hf_SECRET}\nthinking_kl: {inner_kl_weight: 0.5}\nnotes: {}\nrewards:\n"
    )
    code, out, err = cli("grpo", "lab.yaml", "--set", "auth.wandb_api_key_env=NONE", "--set", "auth.hf_api_key=SECRET")
    assert code == 0
    for notice in ("lora_dropout", "inner_kl_weight does nothing", "'notes' is ignored", "wandb, which has no key"):
        assert notice in err
    assert ("step 4  reward" in err, "step 3  reward" in err) == (True, False)
    assert tiny.column(tmp_path / "out", "lr")[:3] == pytest.approx([0, 5e-4, 1e-3])
    saved = [str(path.relative_to("out/checkpoints")) for path in sorted(Path("out/checkpoints").rglob("step-*"))]
    assert saved == ["permanent/step-00000002", "permanent/step-00000004", "step-00000004", "step-00000005"]
    assert tiltyard.export("out/checkpoints/permanent/step-00000002", "merged", drift=False)
    samples = read_log(tmp_path / "out/completions.jsonl")
    assert [(line["step"], line["prompt"]) for line in samples] == [(1 + at // 3, "What i") for at in range(15)]
    logged = read_log(tmp_path / "out/metrics.jsonl")[0].keys()
    assert logged >= {"reward", "reward_correctness", "reward_think_format", "tied", "length", "truncated", "entropy"}
    assert "SECRET" not in out + err
    assert not [file for file in Path("out").rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]
    record = read_record(tmp_path / "out/run.json")
    assert (record["rows"], record["held_out"], record["sampling"]["top_p"]) == (20, 2, 0.95)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("trainer.learning_rat=1", "Did you mean 'learning_rate'"),
        ("trainer.learning_rate=fast", "trainer.learning_rate"),
        ("trainer.optim=lion", "optim 'lion' is not supported"),
        ("trainer.gradient_accumulation_steps=6", "groups of 4"),
        ("objective.name=dr_grp", "Did you mean 'dr_grpo'"),
        ("objective.kwargs.epsilom=1", "Did you mean 'epsilon'"),
        ("objective.class_path=json:JSONDecoder", "subclass of tiltyard.PolicyLoss"),
        ("data.provider=gsm8k_math_curiculum", "Did you mean 'gsm8k_math_curriculum'"),
        ("rewards.weights.corectness=1", "Did you mean 'correctness'"),
        ("rewards.kwargs.repetition.ngram=1", "Did you mean 'ngram_size'"),
        ("rewards.kwargs.repetition.ngram_size=0", "rewards.kwargs.repetition.ngram_size"),
        ("grpo.use_vllm=true", "grpo.use_vllm: vLLM is not supported"),
        ("grpo.use_liger_kernel=true", "unknown key 'use_liger_kernel'"),
        ("grpo.loss_type=ppo", "grpo.loss_type"),
        ("grpo.reward_weights=[1]", "one weight for each of correctness, think_format, length"),
        ("reward.weights.length=1", "no section 'reward'. Did you mean 'rewards'"),
        ("Generation.top_p=1", "no section 'Generation'. Did you mean 'generation'"),
        ("rewards.weights.loss=1", "There is no reward 'loss'"),
        ("rewards.kwargs.f1.beta=1", "takes no options"),
        ("model.load_in_4bit=true", "needs model.use_lora_adapters"),
    ],
)
def test_mistakes_are_named_before_anything_loads(change, message):
    with pytest.raises(TiltyardError, match=message):
        tiltyard.grpo(LEAST, [change])


def test_a_recipe_gives_way_to_the_keys_that_are_set():
    own = load_config(
        LEAST | {"objective": {"name": "dapo", "kwargs": {"beta": "1e-2"}}, "grpo": {"epsilon": 0.1}}
    ).grpo
    assert (own.epsilon_high, own.mask_truncated_completions, own.beta, own.epsilon) == (0.28, True, 0.01, 0.1)


@pytest.mark.parametrize("extra", [{}, {"model.load_in_4bit": True}, {"model.use_lora_adapters": False}], ids=str)
def test_it_learns_what_is_rewarded(llama, tmp_path, extra):
    changes = [
        "trainer.max_steps=20",
        "trainer.gradient_accumulation_steps=32",
        "data.holdout=10",
        "duel.strict_length=true",
        *(f"{key}={value}" for key, value in extra.items()),
    ]
    result = tiltyard.grpo(tiny.grpo_config(llama, tmp_path), changes)
    assert (result.verdict, result.duel.metric, result.duel.n) == ("go", "reward", 10)


@pytest.mark.parametrize(
    "changes",
    [
        ["grpo.beta=0.1"],
        ["grpo.beta=0.1", "grpo.num_iterations=2", "grpo.steps_per_generation=16", "grpo.log_completions=true"],
        ["grpo.beta=0.1", "model.use_lora_adapters=false", "grpo.sync_ref_model=true", "grpo.ref_model_sync_steps=2"],
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(llama, tmp_path, changes):
    changes = [*changes, "trainer.max_steps=9", "trainer.save_steps=3", "data.max_samples=7"]
    tiltyard.grpo(tiny.grpo_config(llama, tmp_path / "whole"), changes)
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    for step in (6, 9):
        shutil.rmtree(tmp_path / f"broken/checkpoints/step-{step:08d}")
    tiltyard.grpo(tiny.grpo_config(llama, tmp_path / "broken"), changes)
    torch.testing.assert_close(tiny.weights(tmp_path / "broken"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)
    assert tiny.column(tmp_path / "broken", "kl") == tiny.column(tmp_path / "whole", "kl")
    assert read_log(tmp_path / "broken/completions.jsonl") == read_log(tmp_path / "whole/completions.jsonl")


def test_the_reference_is_the_adapter_that_the_stage_began_with(llama, tmp_path):
    tiltyard.sft(llama, tiny.sums(), tmp_path / "sft", lr=1e-2, holdout=0)
    tiltyard.grpo(tiny.grpo_config(tmp_path / "sft", tmp_path / "run"), ["grpo.beta=0.1", "trainer.max_steps=2"])
    first, second = tiny.column(tmp_path / "run", "kl")
    assert first < 1e-9 < 1e-5 < second


def test_rollouts_stop_at_every_stop_token_and_rewards_see_special_tags(tmp_path, capsys):
    """The model's own sampling defaults would make every completion the same."""
    tokenizer = tiny.make_tokenizer(special=[f"<tag{at}>" for at in range(60)])
    model, stops, seen = tiny.save_model(tmp_path / "model", tokenizer=tokenizer), list(range(100, 130)), []
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops, "top_k": 1, "do_sample": True}))

    def note(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    tiltyard.grpo(
        tiny.grpo_config(model, tmp_path / "run") | {"rewards": {"functions": [note]}}, ["trainer.max_steps=5"]
    )
    ends = {*stops, tokenizer.eos_token_id}
    assert all(not ends & set(ids[:-1]) for _, ids in seen) and any(ids[-1] in stops for _, ids in seen)
    assert all(text == tokenizer.decode(ids[:-1] if ids[-1] in ends else ids) for text, ids in seen)
    assert any("<tag" in text for text, _ in seen) and len({text for text, _ in seen}) > 12
    assert set(read_record(tmp_path / "run/run.json")["sampling"]["stop_ids"]) == ends
    assert "every group has tied for 5 draws" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1 / 0], "ZeroDivisionError"),
        (lambda completions: [float("nan")] * len(completions), "gave nan for data, row 1"),
        (lambda completions: [1], "gave 1 values for 8 completions"),
    ],
)
def test_a_broken_reward_stops_the_run_before_it_trains(llama, tmp_path, reward, message):
    with pytest.raises(TiltyardError, match=message):
        tiltyard.grpo(tiny.grpo_config(llama, tmp_path) | {"rewards": {"functions": [reward]}})
    assert read_log(tmp_path / "metrics.jsonl") == []


def test_trls_own_rewards_run_as_they_are_and_agree_with_the_built_in_ones():
    texts = ["<think>6 x 2</think> It is \\boxed{12}.", "It is \\boxed{13}." + " So." * 7, "<think>12 " * 5]

    async def later(completions, n, trainer_state, **_):
        return [n[0] + trainer_state.global_step] * len(completions)

    functions = [accuracy_reward, think_format_reward, get_soft_overlong_punishment(50, 10), later]
    ours = rewards_of(texts)
    assert rewards_of(texts[:2], "\\boxed{12}", functions=functions) == [[*row, 3] for row in ours[:2]]
    assert ours == [[1, 1, 0], [0, 0, -0.5], [0, 0, -1]]
    assert rewards_of(["abcabc", "ab"], kwargs={"repetition": {"max_penalty": -2}}, weights={"repetition": 1}) == [
        [-0.5],
        [0],
    ]


def test_the_example_plug_ins_run(llama, tmp_path):
    changes = [f"model.name={llama}", f"trainer.output_dir={tmp_path}", "trainer.max_steps=2", "data.holdout=2"]
    tiltyard.grpo(EXAMPLES / "plugins.yaml", changes)
    assert len(tiny.column(tmp_path, "reward_brevity")) == 2
    assert min(tiny.column(tmp_path, "grad_norm")) > 0


def test_the_curriculum_is_gsm8k_then_math_by_level(shared):
    config = yaml.safe_load((EXAMPLES / "curriculum.yaml").read_text())
    config["data"]["kwargs"] = {"gsm8k": str(shared / "gsm8k"), "math": str(shared / "math500")}
    rows = load_prompts(load_config(config).data, Path(), Path(), ReadReport())
    levels = [row.fields["level"] for row in rows]
    train = (shared / "gsm8k/train.jsonl").read_text().splitlines()
    assert (levels == sorted(levels), levels.count(0), len(rows), levels[-1]) == (True, len(train), len(train) + 500, 5)
    assert rows[0].fields["answer"] == json.loads(train[0])["answer"].split("#### ")[1]


def test_a_split_that_a_folder_lacks_is_refused(tmp_path):
    for name in ("train", "test"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.sums(2))
    config = load_config(LEAST | {"data": {"provider": str(tmp_path), "split": "validation"}})
    with pytest.raises(TiltyardError, match="no split named 'validation'"):
        load_prompts(config.data, tmp_path, tmp_path, ReadReport())


def test_a_users_reward_may_share_its_name_with_a_built_in_one(tmp_path):
    (tmp_path / "mine.py").write_text("def length(completions, **_):\n    return [1] * len(completions)\n")
    weights = {"mine.py:length": 1, "length": 0.1}
    assert Rewards(load_config(LEAST | {"rewards": {"weights": weights}}), tmp_path).weights == weights


def test_a_section_that_holds_anchors_for_a_real_one_only_warns(capsys):
    assert load_config(LEAST | {"base_trainer": {"seed": 1}}).trainer.seed == 42
    assert "'base_trainer' is ignored" in capsys.readouterr().err


def test_a_glob_in_the_working_folder_comes_before_one_beside_the_config(tmp_path, monkeypatch):
    for name, count in (("here", 2), ("beside", 3), ("empty", 0)):
        (tmp_path / name).mkdir()
        tiny.write_rows(tmp_path / name / ("rows.jsonl" if count else "other"), tiny.sums(count))
    data = load_config(LEAST | {"data": {"provider": "r*.jsonl"}}).data
    for name, count in (("here", 2), ("empty", 3)):
        monkeypatch.chdir(tmp_path / name)
        assert len(load_prompts(data, tmp_path / "beside", tmp_path, ReadReport())) == count


def test_a_model_that_another_command_downloaded_trains_offline(llama, tmp_path, monkeypatch):
    revision = "a" * 40
    repository = tmp_path / "hub/models--me--model"
    shutil.copytree(llama, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    tiltyard.grpo(tiny.grpo_config("me/model", "run"), ["trainer.max_steps=1"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hub", "run"]
