"""The researcher's four functions, and the example that is built on them."""

import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.plugins import code_hash
from tiltyard.engine.gpu.sharding import Lockstep

EXAMPLE = Path(__file__).parents[2] / "examples/own_method.py"
STEADY = {"schedule": "constant", "warmup": 0, "lr": 1e-3, "holdout": 0, "cpu": True}


def pairs(count):
    rows = enumerate(tiny.sums(count))
    return [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no " * (at % 3 + 1)} for at, row in rows]


def stock_logprobs(model, prompt, answer):
    encode = AutoTokenizer.from_pretrained(model.name_or_path).encode
    asked, said = (
        encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
        encode(f"{answer}<|im_end|>"),
    )
    logits = model(torch.tensor([asked + said])).logits[0, len(asked) - 1 : -1]
    return logits.log_softmax(-1)[range(len(said)), said]


def token_mean(model, rows, mean_length):
    return -torch.stack([answer.sum() for (answer,) in tiltyard.logprobs(model, rows)]) / mean_length


def test_the_example_follows_the_papers_formula_step_by_step(llama, tmp_path):
    """Equations 3 to 7 of arXiv:2403.07691, on separate rows through the stock model."""
    options = STEADY | {"full": True, "max_steps": 3, "micro_batch_tokens": 64, "max_grad_norm": 0}
    runpy.run_path(EXAMPLE)["main"](llama, pairs(6), tmp_path, **options)
    model = AutoModelForCausalLM.from_pretrained(llama)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    for _ in range(3):
        loss = 0
        for pair in pairs(6):
            won, lost = (stock_logprobs(model, pair["prompt"], pair[side]).mean().exp() for side in list(pair)[1:])
            odds_ratio = (won / (1 - won)) / (lost / (1 - lost))
            loss += (-won.log() - 0.1 * odds_ratio.log().sigmoid().log()) / 6
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert tiny.column(tmp_path, "loss") == pytest.approx(losses, rel=1e-4)
    assert max((part - model.get_parameter(name)).abs().mean() for name, part in tiny.weights(tmp_path).items()) < 2e-6


def test_the_example_resumes_and_ends_with_a_report_and_a_verdict(llama, tmp_path):
    main = partial(runpy.run_path(EXAMPLE)["main"], llama, pairs(50), holdout=10, lr=5e-3, max_steps=8, save_steps=4)
    whole = main(tmp_path / "whole")
    assert (whole.verdict, whole.duel.metric) == ("inconclusive", "preference") and whole.duel.interval[0] > 0
    assert "Log odds ratio" in (whole.out / "report.html").read_text()
    shutil.rmtree(shutil.copytree(whole.out, tmp_path / "broken") / "checkpoints/step-00000008")
    torch.testing.assert_close(tiny.weights(main(tmp_path / "broken").out), tiny.weights(whole.out), atol=0, rtol=0)


def test_a_mean_over_tokens_is_sft_however_the_step_is_cut(llama, tmp_path):
    tiltyard.sft(llama, tiny.sums(), tmp_path / "sft", **{"epochs": 1} | STEADY)
    tiltyard.train(llama, tiny.sums(), tmp_path / "own", loss=token_mean, micro_batch_tokens=40, **STEADY)
    for name in ("loss", "grad_norm"):
        assert tiny.column(tmp_path / "own", name) == pytest.approx(tiny.column(tmp_path / "sft", name), rel=1e-4)
    with pytest.raises(TiltyardError, match="the loss function changed"):
        tiltyard.train(llama, tiny.sums(), tmp_path / "own", loss=partial(token_mean, mean_length=1), **STEADY)


SCRIPT = """
class Odd(dict):
    __getattr__ = dict.__getitem__

weight, steps, odd = {weight}, {steps}, Odd()

def helper(x):
    return [weight * part + {inner} for part in x]

def make(scale):
    def loss(model, rows, beta={beta}):
        # It takes many steps.
        return scale * beta * helper(rows) + odd.steps + later
    return loss
    later = 1

loss = make({scale})
"""


@pytest.mark.parametrize("changed", ["weight", "inner", "beta", "scale", "steps"])
def test_the_hash_of_a_loss_follows_what_it_uses_and_not_the_rest_of_its_script(tmp_path, changed):
    def hashed(value):
        values = dict.fromkeys(["weight", "inner", "beta", "scale", "steps"], 1) | {changed: value}
        (path := tmp_path / f"script{value}.py").write_text(SCRIPT.format(**values))
        return code_hash(runpy.run_path(path)["loss"])

    assert (hashed(1) == hashed(2)) == (changed == "steps")


@pytest.mark.parametrize(
    "inside", [lambda model: tiltyard.sample(model, "Hi"), torch.no_grad()(lambda model: model(tiny.forest()))]
)
def test_a_loss_that_would_put_sharded_ranks_out_of_step_is_refused(llama, inside):
    model = tiltyard.load(llama).rerouted(path="tree")
    model = model.rerouted(lockstep=Lockstep(model.transformer))
    with pytest.raises(TiltyardError, match="Leave fsdp out"), model.lockstep(learning=True):
        inside(model)


@pytest.mark.parametrize(
    "spoil", [torch.sum, torch.Tensor.detach, torch.Tensor.tolist, lambda losses: (losses, {"step": losses})]
)
def test_a_loss_of_the_wrong_shape_is_refused_before_any_step(llama, tmp_path, spoil):
    with pytest.raises(TiltyardError, match="one value for each row"):
        tiltyard.train(llama, tiny.sums(), tmp_path, loss=lambda *given: spoil(token_mean(*given, 1)), **STEADY)
    assert tiny.column(tmp_path, "loss") == []


def test_logprobs_and_their_gradients_are_the_stock_models(llama):
    model, stock = tiltyard.load(llama, full=True, cpu=True), AutoModelForCausalLM.from_pretrained(llama)
    rows = [*pairs(2), {"prompt": "Say yes", "answer": "yes"}]
    ours = tiltyard.logprobs(model, rows)
    theirs = [[stock_logprobs(stock, row["prompt"], row[side]) for side in list(row)[1:]] for row in rows]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    totals = [sum(side.sum() for row in found for side in row) for found in (ours, theirs)]
    torch.testing.assert_close(*map(tiny.gradients, (model.network, stock), totals), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "", "answer": ""}, "every column empty"),
        ({"prompt": "q"}, "row 2 is a row with nothing to train"),
        ({"prompt": "q" * 3000, "answer": "a"}, "longer than 2,048"),
        ({"prompt": "q", "answer": "a", "tools": [{"name": "f"}]}, "drops tool calls"),
    ],
)
def test_no_row_is_left_out_of_logprobs_in_silence(llama, row, message):
    with pytest.raises(TiltyardError, match=message):
        tiltyard.logprobs(tiltyard.load(llama), [*tiny.sums(1), row])


def test_samples_are_generates_and_follow_the_weights(llama):
    model, tokenizer = tiltyard.load(llama, cpu=True), AutoTokenizer.from_pretrained(llama)
    talk, found = [{"role": "user", "content": "Say yes"}], []
    for _ in range(2):
        answers = tiltyard.sample(model, ["Say yes", talk, {"question": "Say yes"}], max_new_tokens=6)
        asked = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt")
        found.append(model.network.generate(**asked, max_new_tokens=6)[0, -6:].tolist())
        assert [(one.ids, one.text) for one in answers] == [(found[-1], tokenizer.decode(found[-1]))] * 3
        assert tiltyard.sample(model, {"prompt": "Say yes"}, max_new_tokens=6)[0].ids == found[-1]
        optimizer = torch.optim.SGD([part for part in model.parameters() if part.requires_grad], 1)
        tiltyard.logprobs(model, tiny.sums(1))[0][0].sum().neg().backward()
        optimizer.step()
    assert found[0] != found[1]


def test_a_sample_does_not_depend_on_its_neighbours_and_repeats_differ(llama):
    sample = partial(tiltyard.sample, tiltyard.load(llama), temperature=1, max_new_tokens=8)
    first, again, other = (one.ids for one in sample(["One", "One", "Two"]))
    assert first != again and [one.ids for one in sample(["Two", "One"])] == [other, first]


def test_a_loss_reads_its_rows_own_columns(llama, tmp_path):
    def weighted(model, rows):
        return torch.tensor([row.fields["worth"] for row in rows]) * token_mean(model, rows, 1)

    rows = [row | {"worth": at % 3} for at, row in enumerate(tiny.sums(6))]
    tiltyard.train(llama, rows, tmp_path, loss=weighted, micro_batch_tokens=40, **STEADY)
    stock = AutoModelForCausalLM.from_pretrained(llama)
    expected = -sum(row["worth"] * stock_logprobs(stock, row["prompt"], row["answer"]).sum() for row in rows) / 6
    assert tiny.column(tmp_path, "loss") == pytest.approx([expected.item()], rel=1e-4)
