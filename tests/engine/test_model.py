import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiltyard import TiltyardError
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine import logprobs, probe
from tiltyard.engine.kernels.products import linear
from tiltyard.models.settings import MemorySettings

PATHS = {"gpt2": "tree", "experts": "tree", "scaled": "tree", "hybrid": "plain"}


def assert_equals_separate_rows(model, branches, temperature=1.0):
    ours = torch.cat(model(branches, temperature).logprobs)
    theirs = torch.cat([tiny.plain_logprobs(model.transformer, branch, temperature) for branch in branches])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    pull = torch.linspace(-1, 2, len(ours)) / len(ours)
    found, expected = (tiny.gradients(model, side @ pull) for side in (ours, theirs))
    assert max(part.abs().max() for part in expected.values()) > 1e-2
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_tree_gives_the_logprobs_and_gradients_of_separate_rows(models, architecture, full, capsys):
    """The longer rows pass the sliding window, and the shorter ones do not."""
    model = tiny.make_model(models(architecture), full)
    assert model.route.path == PATHS.get(architecture, "lean")
    assert ("takes the plain path" in capsys.readouterr().err) == (architecture == "hybrid")
    assert_equals_separate_rows(model, tiny.forest(length=30))
    assert_equals_separate_rows(model, tiny.forest(length=12), temperature=0.7)


def test_a_model_with_eager_attention_keeps_its_rows_apart(llama):
    network = AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")
    assert_equals_separate_rows(probe.probed(network, tiny.choose_hardware(True)), tiny.forest())


def test_the_probe_rejects_a_fast_path_that_is_wrong(llama, monkeypatch, capsys):
    def leaky(segments):
        return lambda layer, q, k, v, scale: torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )

    monkeypatch.setattr("tiltyard.engine.windows.tree_attention", leaky)
    model = tiny.make_model(llama)
    assert model.route.path == "plain"
    assert "a check against transformers was off" in capsys.readouterr().err
    assert_equals_separate_rows(model, tiny.forest())


def test_rotary_codes_that_depend_on_the_length_are_decided_from_the_config(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny.make_model(tiny.save_model(tmp_path, rope_parameters=rope, max_position_embeddings=16))
    assert model.route.tree_limit == 16


@pytest.mark.parametrize("architecture", ["llama", "scaled"])
def test_logits_in_small_chunks_give_the_same_logprobs_and_entropy(models, architecture, monkeypatch):
    monkeypatch.setattr(logprobs, "_LOGITS_PER_BLOCK", {"cpu": 1})
    monkeypatch.setattr(logprobs, "_LOGITS_PER_CHUNK", 1000)
    model, branch = tiny.make_model(models(architecture), full=True), tiny.forest()[3]
    assert_equals_separate_rows(model, tiny.forest())
    logits = model.transformer(input_ids=model.tensor(branch.ids[None])).logits[0, :-1]
    expected = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(model([branch]).entropy[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "hybrid"])
def test_checkpointing_changes_no_gradient_and_keeps_less(models, architecture):
    def run(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda part: kept.append(part.numel()) or part, lambda x: x):
            loss = torch.cat(model(tiny.forest()).logprobs).sum()
        return tiny.gradients(model, loss), sum(kept)

    model = tiny.make_model(models(architecture))
    plain, before = run(model)
    model.memory.plan(30, MemorySettings(gradient_checkpointing=True))
    recomputed, after = run(model)
    torch.testing.assert_close(recomputed, plain)
    assert after < before / 2


def test_checkpointing_starts_only_when_memory_needs_it(llama):
    model = tiny.make_model(llama)
    model.memory.plan(100, MemorySettings())
    assert not model.memory.recompute
    model.memory.plan(10**10, MemorySettings())
    assert model.memory.recompute


@pytest.mark.parametrize(
    ("architecture", "prefix", "budget", "count"),
    [("llama", 3000, None, 1), ("llama", 10, None, 4), ("llama", 3000, 4096, 3), ("hybrid", 3000, None, 3)],
)
def test_a_micro_batch_outgrows_the_default_budget_only_to_share_a_prefix(models, architecture, prefix, budget, count):
    model = tiny.make_model(models(architecture))
    model.memory.plan(100, MemorySettings(micro_batch_tokens=budget, gradient_checkpointing=False))
    units = [[Branch.of([5] * prefix, [10 + row] * (3500 - prefix))] for row in range(6 if prefix > 10 else 4)]
    assert len(model.cut(units)) == count


def test_a_model_whose_layers_attend_twice_takes_the_plain_path(capsys):
    config = AutoConfig.for_model("diffllama", vocab_size=99, **tiny.GROUPED)
    model = probe.probed(AutoModelForCausalLM.from_config(config), tiny.choose_hardware(True))
    assert model.route.path == "plain"
    assert "takes the plain path" in capsys.readouterr().err


def test_a_batch_with_nothing_to_train_adds_zero(llama):
    assert torch.cat(tiny.make_model(llama)([Branch.of([5, 6, 7], [])]).logprobs).sum() == 0


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gpt2"])
def test_bf16_follows_fp32_and_keeps_trainable_weights_in_fp32(models, architecture, full):
    sides = [tiny.make_model(models(architecture), full, precision) for precision in ("fp32", "bf16")]
    assert sides[1].route.path == sides[0].route.path
    assert {part.dtype for part in sides[1].parameters() if part.requires_grad} == {torch.float32}
    grads = [tiny.gradients(side, torch.cat(side(tiny.forest()).logprobs).mean()) for side in sides]
    exact, rounded = (torch.cat([part.flatten() for part in side.values()]) for side in grads)
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 7), (1, 7)])
@pytest.mark.parametrize("width", [1, 3, 40])
def test_our_linear_is_torchs(shape, width):
    parts = [torch.randn(size, requires_grad=True) for size in (shape, (width, 7), (width,))]
    ours, theirs = linear(*parts), torch.nn.functional.linear(*parts)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), parts) for out in (ours, theirs)))


@pytest.mark.parametrize(
    ("architecture", "targets"), [("llama", "all-linear"), ("llama", "v_proj"), ("gpt2", "all-linear")]
)
def test_an_adapter_on_the_top_layer_has_the_gradients_of_a_whole_one_there(models, architecture, targets):
    whole, top = (tiny.make_model(models(architecture), lora_targets=targets, lora_layers=n) for n in (None, 1))
    own, last = dict(top.named_parameters()), f".{whole.config.num_hidden_layers - 1}."
    for name, part in whole.named_parameters():
        if "lora_" in name:
            part.data = own[name].data if last in name else 0 * part.data
    theirs, ours = (tiny.gradients(one, torch.cat(list(one(tiny.forest()).logprobs)).sum()) for one in (whole, top))
    torch.testing.assert_close(
        ours, {name: part for name, part in theirs.items() if last in name}, rtol=1e-4, atol=1e-5
    )
    with pytest.raises(TiltyardError, match="has only 2 layers"):
        tiny.make_model(models(architecture), lora_layers=3)
