"""`engine.module` behaves as the transformers model would, on both load routes."""

import json
import time

import pytest
import torch
import transformers

import shardprep
from support.models import (
    logits_of,
    on_device,
    plain_model,
    prompts,
    random_model,
    relative_error,
    save_model,
    save_tokenizer,
    tokens_of,
)
from support.ranks import ROUTES, load_engine, rank

pytestmark = pytest.mark.gpu
both_routes = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("source"), "llama", max_position_embeddings=2048)
    settings = {"max_new_tokens": 5, "repetition_penalty": 3.0, "pad_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def shards(source, tmp_path_factory):
    return shardprep.split(source, 2, tmp_path_factory.mktemp("shards"), max_part_size="300kB")


def use_shards(use, route, folder):
    return use(load_engine(route, folder).module, folder)


def use_plain(use, folder):
    """On the ranks' device, since a GPU draws other random numbers."""
    return use(plain_model(folder).to("cuda" if torch.cuda.is_available() else "cpu"), folder)


def stored_settings(model, folder):
    tokens = model.generate(**on_device(prompts(model.config), model)).tolist()
    assert len(tokens[0]) == 24 + 5
    return tokens


def given_settings(model, folder):
    settings = transformers.GenerationConfig(max_new_tokens=3, suppress_tokens=list(range(400)))
    return model.generate(
        **on_device(prompts(model.config), model), generation_config=settings
    ).tolist()


def long_prompt(model, folder):
    return model.generate(torch.arange(1100, device=model.device)[None] % 500 + 3).tolist()


def beams(model, folder):
    return tokens_of(model, num_beams=3, num_return_sequences=2)


def streamed(model, folder):
    streamer = transformers.TextIteratorStreamer(transformers.AutoTokenizer.from_pretrained(folder))
    ids = torch.tensor([[5, 6, 7]], device=model.device)
    tokens = model.generate(ids, streamer=streamer if rank() == 0 else None)
    if rank() == 0:
        assert "".join(streamer).split() == [f"w{token}" for token in tokens[0].tolist()]
    return tokens.tolist()


def piped(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    return pipeline("w5 w6 w7", max_new_tokens=4, do_sample=False)


def sampled(model, folder):
    """Half the vocabulary ends a sequence, so the rows stop early and at different steps."""
    torch.manual_seed(7 + rank())
    torch.rand(100 * rank(), device=model.device)
    ending = list(range(0, 509, 2))
    runs = [
        tokens_of(model, do_sample=True, eos_token_id=ending, max_new_tokens=40) for _ in "abcd"
    ]
    assert all(len(run[0]) < 24 + 40 for run in runs) and runs[0] != runs[1]
    return runs


def static_cache(model, folder):
    return tokens_of(model, cache_implementation="static", disable_compile=True)


def chunked_prefill(model, folder):
    options = {"cache_implementation": "static", "prefill_chunk_size": 7, "disable_compile": True}
    return tokens_of(model, **options)


def from_embeddings(model, folder):
    vectors = model.get_input_embeddings()(torch.tensor([[5, 300, 508]], device=model.device))
    return model.generate(inputs_embeds=vectors).tolist()


@both_routes
@pytest.mark.parametrize(
    "use",
    [
        *(stored_settings, given_settings, long_prompt, beams, streamed, piped, sampled),
        *(static_cache, from_embeddings),
        pytest.param(chunked_prefill, marks=pytest.mark.oldest),
    ],
)
def test_same_result_as_transformers(use, route, ranks, source, shards):
    assert ranks(2).run(use_shards, use, route, shards) == [use_plain(use, source)] * 2


def through_the_engine(route, folder):
    engine = load_engine(route, folder)
    ids = torch.arange(1100, device=engine.module.device)[None] % 500 + 3
    return type(engine).__name__, engine.generate(input_ids=ids).tolist()


@both_routes
def test_engine_generates_past_1024_tokens(route, ranks, source, shards):
    expected = "InferenceEngine", use_plain(long_prompt, source)
    assert ranks(2).run(through_the_engine, route, shards) == [expected] * 2


def stopped_by_one_rank(model, folder):
    def criterion(ids, scores):
        return torch.full((len(ids),), rank() == 1 and ids.shape[1] >= 26, device=ids.device)

    def slow_on_rank_one(ids, scores):
        time.sleep(0.3 * rank())
        return scores

    by_clock = tokens_of(model, max_time=0.2, logits_processor=[slow_on_rank_one])
    return len(tokens_of(model, stopping_criteria=[criterion])[0]), len(by_clock[0])


def test_ranks_stop_together(ranks, shards):
    assert ranks(2).run(use_shards, stopped_by_one_rank, "load", shards) == [(26, 25)] * 2


def as_replica(route, folder):
    shards, model = shardprep.Shards(folder), load_engine(route, folder).module
    torch.manual_seed(0)
    samples = tokens_of(model, do_sample=True)
    torch.manual_seed(0)
    assert tokens_of(model, do_sample=True) == samples
    place = shards.replica, shards.replicas, shards.rank, shards.group.size()
    return place, logits_of(model, shards.replica), tokens_of(model, shards.replica), samples


@both_routes
def test_replicas_answer_different_prompts(route, ranks, source, shards):
    places, logits, tokens, samples = zip(*ranks(4).run(as_replica, route, shards), strict=True)
    assert places == ((0, 2, 0, 2), (0, 2, 1, 2), (1, 2, 0, 2), (1, 2, 1, 2))
    plain = plain_model(source)
    for index in range(4):
        assert relative_error(logits[index], logits_of(plain, index // 2)) < 1e-5
        assert tokens[index] == tokens_of(plain, index // 2)
    assert samples[0] == samples[1] != samples[2] == samples[3]


def head_output(model, folder):
    with torch.no_grad():
        return type(model).__name__, model(**on_device(prompts(model.config), model))[0].cpu()


@both_routes
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", transformers.AutoModelForSequenceClassification),
        ("gpt2", transformers.AutoModelForTokenClassification),
        ("opt", transformers.AutoModel),
        ("bloom", transformers.AutoModel),
        ("t5", transformers.AutoModelForTextEncoding),
    ],
)
def test_loads_as_the_class_in_architectures(name, kind, route, ranks, tmp_path):
    model = random_model(name, model_class=kind)
    model.save_pretrained(tmp_path / "source")
    shards = shardprep.split(tmp_path / "source", 2, tmp_path / "shards")
    class_name, expected = head_output(model, None)
    for result in ranks(2).run(use_shards, head_output, route, shards):
        assert result[0] == class_name and relative_error(result[1], expected) < 1e-5


def eager_outputs(folder):
    model = shardprep.load(folder, attn_implementation="eager").module
    return model.config._attn_implementation, logits_of(model)


@pytest.mark.parametrize("name", ["llama_odd", "falcon_rw", "gpt_bigcode", "phi3"])
def test_attn_implementation(name, ranks, tiny, tiny_shards):
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        tiny(name), attn_implementation="eager"
    )
    for implementation, logits in ranks(2).run(eager_outputs, tiny_shards(name, 2)):
        assert implementation == "eager"
        assert relative_error(logits, logits_of(plain)) < 1e-5


def opened_files(route, folder):
    """Python's own opens, and the files that safetensors maps for DeepSpeed."""
    import sys
    from pathlib import Path

    import deepspeed

    seen = set()
    sys.addaudithook(lambda event, args: event == "open" and seen.add(str(args[0])))
    shards = shardprep.Shards(folder)
    model = shards.empty_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 0
    if route == "load":
        shardprep.load(folder)
    else:
        seen.add(shards.options["base_dir"] + "/")
        deepspeed.init_inference(model, checkpoint=shards.checkpoint, **shards.options)
    return {Path(name + "x").parent.name for name in list(seen) if "/rank-" in name}


@both_routes
def test_a_rank_opens_only_its_own_files(route, ranks, shards):
    assert ranks(2).run(opened_files, route, shards) == [{"rank-00"}, {"rank-01"}]
