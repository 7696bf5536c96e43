from collections import defaultdict
from itertools import islice
from random import Random

import families
import numpy as np
import pytest
import tiny
import torch
from scipy.stats import chisquare
from tiny import sampled
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.sampling import sampler as sampling_module
from tiltyard.engine.sampling.distribution import Sampling, draw
from tiltyard.engine.sampling.merged_lora import MergedProjector
from tiltyard.engine.sampling.padded import generate
from tiltyard.engine.sampling.prefix_cache import CachedPrefix, History
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete

PROMPTS = [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 9], [40], [5, 6, 7, 8, 9, 10, 11], [90, 91], [17, 3, 17, 3, 80]]
# So many that rows stop at different steps.
STOPS = list(range(100, 125))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_output_equals_generates(models, architecture):
    policy = tiny.make_model(models(architecture))
    for prompt, done in zip(PROMPTS, sampled(policy, PROMPTS, [0] * 7, Sampling(9, STOPS), rows=3), strict=True):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": STOPS, "pad_token_id": 0}
        expected = policy.transformer.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            0, len(prompt) :
        ].tolist()
        assert done == expected


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
def test_a_sample_depends_on_its_prompt_and_seed_alone(models, architecture):
    policy, sampling = tiny.make_model(models(architecture)), Sampling(20, STOPS, temperature=1.0, top_p=0.9)
    together = sampled(policy, PROMPTS, range(7), sampling, rows=4)
    assert together == [sampled(policy, [prompt], [at], sampling)[0] for at, prompt in enumerate(PROMPTS)]
    assert together[0] != together[1]
    assert len(set(map(len, together))) > 2


@pytest.mark.usefixtures("without_c_step")
def test_a_shared_prompt_is_read_once(llama):
    policy, read = tiny.make_model(llama), []
    policy.transformer.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    sampled(policy, [list(range(5, 55))] * 8, range(8), Sampling(3, [], temperature=1.0))
    assert read == [50, 8, 8]


def drain(sampler, said, steps=None):
    for tokens in islice(iter(sampler.step, []), steps):
        for token in tokens:
            said[token.request].append(token.id)
    return said


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "sliding", "hybrid"])
@pytest.mark.parametrize("seed", range(3))
def test_requests_that_join_and_leave_between_steps_get_what_they_would_alone(models, architecture, seed):
    """Each has settings of its own, and later ones outgrow the cache in length and in slots."""
    model, random, said = tiny.make_model(models(architecture)), Random(seed), defaultdict(list)
    sampler, requests, cancelled = Sampler(model, rows=5), {}, {}
    for at in range(12):
        shape = random.choice([{}, {"temperature": 1.0}, {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.3}])
        sampling = Sampling(random.randint(2, 4 + 2 * at), STOPS[: random.randrange(9)], **shape)
        request = Request(random.choice(PROMPTS) * random.choice([1, 1, 12]), at, sampling)
        requests[sampler.add(request)] = request
        drain(sampler, said, random.randrange(3))
        if at % 4 == 3:
            sampler.cancel(gone := random.choice(list(requests)[-3:]))
            cancelled[gone] = len(said[gone])
    drain(sampler, said)
    for number, request in requests.items():
        (alone,) = sampled(model, [request.prompt], [request.seed], request.sampling)
        assert said[number] == alone[: cancelled.get(number)]


def test_a_request_starts_before_earlier_ones_have_ended(llama):
    sampler, said = Sampler(tiny.make_model(llama)), defaultdict(list)
    early = sampler.add(Request([5, 6], 0, Sampling(20, [])))
    drain(sampler, said, 3)
    late = sampler.add(Request([7], 0, Sampling(20, [])))
    assert [len(drain(sampler, said, 1)[number]) for number in (late, early)] == [1, 4]


def test_after_a_refresh_a_request_goes_on_under_the_new_weights(llama):
    model, said = tiny.make_model(llama), defaultdict(list)
    sampler, (old,) = Sampler(model), sampled(model, [[5, 6, 7]], [0], Sampling(12, []))
    number = sampler.add(Request([5, 6, 7], 0, Sampling(12, [])))
    drain(sampler, said, 4)
    for name, part in model.named_parameters():
        if "lora_B" in name:
            part.data *= 30
    sampler.refresh()
    (new,) = sampled(model, [[5, 6, 7, *old[:4]]], [0], Sampling(8, []))
    assert drain(sampler, said)[number] == old[:4] + new != old


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
def test_a_mask_binds_its_own_request_as_it_would_in_generate(models, architecture):
    model, greedy = tiny.make_model(models(architecture)), Sampling(6, [])
    choices = torch.arange(model.config.vocab_size)
    requests = [Request([5, 6], 0, greedy, lambda said: choices % 7 == len(said)), Request([5, 6], 0, greedy)]
    bound, free = ([token.id for token in tokens] for _, tokens in sorted(complete(Sampler(model), requests)))
    options = {"prefix_allowed_tokens_fn": lambda _, ids: choices[choices % 7 == len(ids) - 2].tolist()}
    assert bound == model.transformer.generate(torch.tensor([[5, 6]]), max_new_tokens=6, **options)[0, 2:].tolist()
    assert [free] == sampled(model, [[5, 6]], [0], greedy) != [bound]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_tokens_logprob_is_the_stock_models(llama, temperature):
    model = tiny.make_model(llama)
    [(_, tokens)] = complete(Sampler(model), [Request([5, 6], 0, Sampling(6, [], temperature, measure=True))])
    expected = tiny.plain_logprobs(model.network, Branch.of([5, 6], [one.id for one in tokens]), temperature or 1)
    assert [one.logprob for one in tokens] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("size", [0, 2048])
def test_a_prompt_that_cannot_be_answered_is_refused(llama, size):
    with pytest.raises(TiltyardError, match="cannot be answered"):
        Sampler(tiny.make_model(llama)).add(Request([5] * size, 0, Sampling(3, [])))


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        (
            {"top_k": 12, "top_p": 0.8, "min_p": 0.1},
            [TopKLogitsWarper(12), TopPLogitsWarper(0.8), MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_states(options, filters):
    logits, seen = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), [0, 1, 2]
    stack = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(1.5), TemperatureLogitsWarper(0.8), *filters])
    expected = stack(torch.tensor([seen]), logits.clone())[0].double().softmax(-1).numpy()
    size, sampling = 8000, Sampling(1, [], temperature=0.8, repetition_penalty=1.5, **options)
    tokens = draw(logits.expand(size, -1), sampling, [np.random.default_rng(0)] * size, [seen] * size)
    counts = np.bincount(tokens, minlength=30)
    assert ((counts > 0) == (expected > 0)).all()
    assert chisquare(counts[expected > 0], size * expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_turn_reads_only_what_its_history_lacks_and_says_what_a_fresh_one_would(models, architecture, monkeypatch):
    model, sampling, read = tiny.make_model(models(architecture)), Sampling(4, [], 1.0, measure=True), []
    sampler, histories, prompts = Sampler(model), [History() for _ in range(4)], [list(range(4, 24))] * 4

    def turn(sampler, prompts, histories):
        requests = [Request(ids, at // 2, sampling, history=histories[at]) for at, ids in enumerate(prompts)]
        return [tokens for _, tokens in sorted(complete(sampler, requests))]

    said = [[token.id for token in tokens] for tokens in turn(sampler, prompts, histories)]
    # Two go on alike, one hears something else, and one's template has rewritten all after its fifth token.
    prompts = [prompts[0] + said[0] + [7, 8]] * 2 + [prompts[0] + said[2] + [9], [4, 5, 6, 7, 8, 99, 98]]
    fresh, hidden = turn(Sampler(model), prompts, [None] * 4), model.hidden
    monkeypatch.setattr(model, "hidden", lambda tokens, *rest: read.append(len(tokens)) or hidden(tokens, *rest))
    histories[3].kept = CachedPrefix(histories[3].kept.ids, histories[3].kept.past)
    for ours, theirs in zip(turn(sampler, prompts, histories), fresh, strict=True):
        assert [one.id for one in ours] == [one.id for one in theirs]
        assert [one.logprob for one in ours] == pytest.approx([one.logprob for one in theirs], abs=1e-4)
    assert read[0] == 3 + 2 + 2


@pytest.mark.usefixtures("without_c_step")
def test_a_system_prompt_is_read_once_though_its_rows_take_turns(llama, monkeypatch):
    model, read, sampling = tiny.make_model(llama), [], Sampling(3, [], 1.0)
    prompts, hidden = [[*range(4, 104), 110 + at] for at in range(9)], model.hidden
    alone = [tiny.sampled(model, [ids], [at], sampling)[0] for at, ids in enumerate(prompts)]
    monkeypatch.setattr(model, "hidden", lambda tokens, *rest: read.append(len(tokens)) or hidden(tokens, *rest))
    assert tiny.sampled(model, prompts, range(9), sampling, rows=3) == alone
    assert sum(read) == 100 + 9 * 3


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
@pytest.mark.parametrize("own", [2, 10])
@pytest.mark.usefixtures("without_c_step")
def test_rows_behind_a_prompt_longer_than_a_pass_share_the_next_one(models, architecture, own, monkeypatch):
    model, read, sampling = tiny.make_model(models(architecture)), [], Sampling(3, [], 1.0)
    prompts, hidden = [[*range(4, 104), *[110 + at] * own] for at in range(9)], model.hidden
    alone = [tiny.sampled(model, [ids], [at], sampling)[0] for at, ids in enumerate(prompts)]
    monkeypatch.setattr(model, "hidden", lambda tokens, *rest: read.append(len(tokens)) or hidden(tokens, *rest))
    monkeypatch.setattr(model.memory, "tokens", 90)
    assert tiny.sampled(model, prompts, range(9), sampling) == alone
    assert read[:2] == [100 + own, 8 * own]


@pytest.mark.parametrize("family", ["Qwen 3.5", "LFM2", "Falcon-H1", "Gemma 2", "gpt-oss"])
def test_the_plain_path_pads_unequal_prompts_into_one_batch_and_changes_no_token(family, tmp_path, monkeypatch):
    families.save_family(family, tmp_path)
    model, sampling, calls = tiny.make_model(tmp_path), Sampling(14, STOPS[:9], 1.0), []
    prompts = [list(range(5 + at, 14 + 2 * at)) for at in range(7)]
    alone = [sampled(model, [ids], [at], sampling)[0] for at, ids in enumerate(prompts)]
    monkeypatch.setattr(sampling_module, "generate", lambda *given: calls.append(1) or generate(*given))
    assert sampled(model, prompts, range(7), sampling) == alone
    assert len(calls) == 1


def test_linear_layers_skip_the_padding_and_each_row_is_as_if_alone(models, monkeypatch):
    model, sampling, rows = tiny.make_model(models("hybrid")), Sampling(6, [], 1.0), []
    prompts = [list(range(5, 5 + length)) for length in (12, 10, 9)]
    expected = sampled(model, prompts, range(3), sampling, rows=1)
    project = MergedProjector.__call__
    monkeypatch.setattr(MergedProjector, "__call__", lambda own, x, *to: rows.append(len(x)) or project(own, x, *to))
    assert sampled(model, prompts, range(3), sampling) == expected
    assert max(rows) == 12 + 10 + 9


def test_a_model_that_reads_its_padding_is_never_padded(models, monkeypatch):
    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.apply_mask_to_padding_states", lambda x, _: x)
    assert not tiny.make_model(models("hybrid")).route.allows_padding


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
@pytest.mark.parametrize(
    ("first_failure", "error"), [(0, torch.OutOfMemoryError), (3, RuntimeError("MPS backend out of memory (9 GiB)"))]
)
def test_running_out_of_memory_halves_the_rows_and_changes_no_token(models, architecture, first_failure, error, capsys):
    model, sampling, passes = tiny.make_model(models(architecture)), Sampling(8, [], 1.0), []
    prompts = [[5, 6 + at] for at in range(8)]
    expected, most = sampled(model, prompts, range(8), sampling), [3]

    def scarce(_, given, hidden):
        passes.append(hidden.numel() // hidden.shape[-1])
        if len(passes) > first_failure and len(sampler._running or given[0]) > most[0]:
            raise error

    model.transformer.get_input_embeddings().register_forward_hook(scarce)
    sampler, requests = Sampler(model), [Request(ids, at, sampling) for at, ids in enumerate(prompts)]
    assert [[one.id for one in tokens] for _, tokens in sorted(complete(sampler, requests))] == expected
    assert capsys.readouterr().err.count("out of memory") == 2
    most[0] = 0
    with pytest.raises(TiltyardError, match="ran out of memory"):
        list(complete(sampler, requests))


def test_the_caches_allowance_counts_a_head_wider_than_its_share(tmp_path):
    model = tiny.make_model(tiny.save_model(tmp_path, "qwen3", head_dim=64))
    sampler = Sampler(model)
    sampler.add(Request([5], 0, Sampling(99, [])))
    sampler.step()
    a_token = sum(store.nbytes for layer in sampler._cache._layers.values() for store in layer) // 100
    assert sampling_module._rows_that_fit(model, 100_000) == 1.5e9 // (a_token * 100_000)
