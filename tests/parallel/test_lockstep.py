"""Ranks that are asked different things raise, or agree. They never mix their answers."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import shardprep
from support.models import logits_of, plain_model, relative_error, tokens_of
from support.ranks import rank

pytestmark = pytest.mark.gpu


def ids_of(model, *tokens):
    return torch.tensor([tokens], device=model.device)


def own_ids(model):
    return ids_of(model, 5, 6, 7 + rank())


def own_vectors(model):
    return torch.full((1, 3, model.config.hidden_size), 1.0 + rank(), device=model.device)


def favouring(token):
    return lambda ids, scores: scores.index_fill(1, ids.new_tensor([token]), 100.0)


def own_cache(model):
    """Of one length on all ranks, but from another prompt on each."""
    caches = [model(ids_of(model, 5, token), use_cache=True) for token in (6, 7)]
    return next(v for v in caches[rank()].values() if isinstance(v, transformers.Cache))


def cropped_cache(model):
    cache = transformers.DynamicCache()
    model(ids_of(model, 5, 6, 7), past_key_values=cache)
    cache.crop(-1 - rank())
    return cache


def own_draft(model):
    torch.manual_seed(rank())
    return type(model)(copy.deepcopy(model.config)).to(model.device).eval()


def under_autocast(model):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=rank() == 1):
        model(ids_of(model, 5))


SMALL_CACHE = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
DIFFERENCES = {
    "forward": lambda m: m.forward(own_ids(m)),
    "body": lambda m: m.model(own_ids(m)),
    "body's forward": lambda m: m.model.forward(input_ids=own_ids(m)),
    "embedding": lambda m: m.get_input_embeddings()(own_ids(m)),
    "head": lambda m: m.lm_head(own_vectors(m)),
    "mlp": lambda m: m.model.layers[0].mlp(own_vectors(m)),
    "which layer": lambda m: m.model.layers[rank()].mlp(own_vectors(m) * 0),
    "which call": lambda m: (m.generate if rank() else m)(ids_of(m, 5)),
    "compiled": lambda m: torch.compile(m, backend="eager")(own_ids(m)),
    "autocast": under_autocast,
    "cache": lambda m: m(ids_of(m, 8), past_key_values=own_cache(m)),
    "cache in generate": lambda m: m.generate(ids_of(m, 5, 6, 8), past_key_values=own_cache(m)),
    "cache length": lambda m: m(ids_of(m, 8), past_key_values=cropped_cache(m)),
    "processor": lambda m: tokens_of(m, logits_processor=[favouring(9 + rank())]),
    "last token": lambda m: tokens_of(m, logits_processor=[favouring(rank())], max_new_tokens=1),
    "beams": lambda m: tokens_of(m, logits_processor=[favouring(9 + rank())], num_beams=2),
    "prefix": lambda m: tokens_of(m, prefix_allowed_tokens_fn=(lambda *_: [9]) if rank() else None),
    "assistant": lambda m: m.generate(ids_of(m, 5), assistant_model=own_draft(m)),
    "one assistant": lambda m: m.generate(
        ids_of(m, 5), assistant_model=own_draft(m) if rank() else None
    ),
    "batch": lambda m: m.generate_batch([[5, 6 + rank()]], None, SMALL_CACHE),
}


def differing(folder, how):
    model = shardprep.load(folder).module
    with pytest.raises(shardprep.ShardprepError, match=r"^Rank 1 .* different (inputs|tokens)"):
        DIFFERENCES[how](model)
    return logits_of(model)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *(("llama", how) for how in DIFFERENCES),
        ("mixtral", "mlp"),
        pytest.param("qwen3_5_text", "cache", marks=pytest.mark.oldest),
    ],
)
def test_a_difference_is_an_error(name, how, ranks, tiny, tiny_shards):
    for logits in ranks(2).run(differing, tiny_shards(name, 2), how):
        assert relative_error(logits, logits_of(plain_model(tiny(name)))) < 1e-5


def with_two_models(folder):
    models = [shardprep.load(folder).module for _ in range(2)]
    logits_of(models[rank()])


def own_encoder_input(folder):
    model = shardprep.load(folder).module
    model.get_encoder()(own_ids(model))


def test_another_model_or_an_encoder(ranks, tiny_shards):
    assert "different inputs" in ranks(2).refusal(with_two_models, tiny_shards("llama", 2))
    assert "different inputs" in ranks(2).refusal(own_encoder_input, tiny_shards("t5", 2))


@torch.no_grad()
def by_hand(model):
    """The same parts and caches as above, used alike on all ranks."""
    ids, cache = ids_of(model, 5, 6, 7, 8), transformers.DynamicCache()
    model.model(inputs_embeds=model.get_input_embeddings()(ids[:, :3]), past_key_values=cache)
    hidden = model.model.forward(ids[:, -1:], past_key_values=copy.deepcopy(cache))[0]
    tokens = model.generate(ids, past_key_values=cache, max_new_tokens=3)
    tokens = model.generate(tokens, past_key_values=cache, max_new_tokens=3)
    return model.lm_head(hidden).detach().cpu(), tokens.tolist()


def on_shards(use, folder):
    return use(shardprep.load(folder).module)


def test_parts_and_caches_work_when_ranks_agree(ranks, tiny, tiny_shards):
    logits, tokens = by_hand(plain_model(tiny("llama")))
    for rank_logits, rank_tokens in ranks(2).run(on_shards, by_hand, tiny_shards("llama", 2)):
        assert relative_error(rank_logits, logits) < 1e-5 and rank_tokens == tokens


def stopping_one_row(model):
    def first_row(ids, scores):
        return torch.tensor([ids.shape[1] >= 26, False], device=ids.device)

    return tokens_of(model, stopping_criteria=[first_row] if rank() == 0 else None)


def test_one_rank_alone_may_have_a_stopping_criterion(ranks, tiny, tiny_shards):
    expected = stopping_one_row(plain_model(tiny("llama")))
    assert expected[0][26:] == [0] * 4 != expected[1][26:]
    assert ranks(2).run(on_shards, stopping_one_row, tiny_shards("llama", 2)) == [expected] * 2


def collectives_on_the_cpu(model):
    """For 5 tokens and for 15, with everything that can stop a rank or fail on it."""
    import deepspeed

    counts, groups = [], []

    def counted(name):
        def collective(*args, group=None, **options):
            groups.append(group)
            return original(*args, group=group, **options)

        original = getattr(torch.distributed, name)
        return collective

    names = ("all_gather", "all_reduce", "broadcast", "all_gather_object")
    with (
        mock.patch.multiple(torch.distributed, **{name: counted(name) for name in names}),
        mock.patch.object(deepspeed.comm, "inference_all_reduce") as peer_to_peer,
    ):
        for length in (5, 15):
            options = {"min_new_tokens": length, "max_new_tokens": length, "max_time": 1000}
            tokens_of(model, streamer=mock.Mock(), **options)
            counts.append(sum(group is not torch.distributed.group.WORLD for group in groups))
            groups.clear()
    return counts[1] - counts[0], peer_to_peer.call_count


def test_a_step_costs_one_agreement_and_deepspeed_sums_nothing(ranks, tiny_shards):
    assert ranks(2).run(on_shards, collectives_on_the_cpu, tiny_shards("llama", 2)) == [(10, 0)] * 2


def gradient(model, output="logits"):
    vectors = torch.ones(1, 3, model.config.hidden_size, device=model.device, requires_grad=True)
    parts = {
        "logits": lambda: model(inputs_embeds=vectors).logits,
        "hidden": lambda: model.model(inputs_embeds=vectors)[0],
        "head": lambda: model.lm_head(vectors),
    }
    parts[output]().square().sum().backward()
    return vectors.grad.cpu()


def gradient_on_shards(folder, output):
    return gradient(shardprep.load(folder).module, output)


@pytest.mark.parametrize("output", ["logits", "hidden", "head"])
def test_a_backward_pass_is_refused(output, ranks, tiny_shards):
    assert "backward pass" in ranks(2).refusal(gradient_on_shards, tiny_shards("llama", 2), output)


def test_gradients_are_right_on_one_rank_and_after_a_merge(ranks, tiny, tiny_shards, tmp_path):
    expected = gradient(plain_model(tiny("llama")))
    (alone,) = ranks(1).run(gradient_on_shards, tiny_shards("llama", 1), "logits")
    merged = gradient(plain_model(shardprep.merge(tiny_shards("llama", 2), tmp_path)))
    assert relative_error(alone, expected) < 1e-4 and torch.equal(merged, expected)


def compiled_steps(model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    settings = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    settings._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": settings}
    streamer = mock.Mock(**{"put.side_effect": [None, None, EOFError] if rank() else None})
    with pytest.raises(EOFError if rank() else shardprep.ShardprepError):
        tokens_of(model, streamer=streamer, **options)
    return tokens_of(model, **options), len(graphs)


def test_a_step_still_compiles_as_one_graph(ranks, tiny, tiny_shards):
    expected = tokens_of(plain_model(tiny("llama"))), 1
    assert ranks(2).run(on_shards, compiled_steps, tiny_shards("llama", 2)) == [expected] * 2
