"""Shards in real ranks against a checkpoint in plain transformers."""

from functools import cache
from itertools import cycle

import torch

from support.models import (
    logits_of,
    on_device,
    plain_model,
    prompts,
    relative_error,
    same_bits,
    tokens_of,
)
from support.ranks import ROUTES, load_engine, outputs_of


def assert_right(launch, source, shards, route="load"):
    plain = plain_model(source)
    expected, tokens = logits_of(plain), tokens_of(plain)
    for logits, generated in launch.run(outputs_of, route, shards, dtype="float32"):
        assert relative_error(logits, expected) < 1e-5 and generated == tokens


def _outputs(model):
    """The prompts' logits, those of two steps with the cache, and the greedy tokens.

    The steps' logits show a fault in the cache that many more tokens could miss.
    """
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    options |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**on_device(prompts(model.config), model), **options)
    return logits_of(model), torch.stack(result.logits[1:]).cpu(), result.sequences.tolist()


def _outputs_on_both_routes(shards):
    return {route: _outputs(load_engine(route, shards).module) for route in ROUTES}


@cache
def expected_outputs(source):
    return _outputs(plain_model(source))


def assert_matches(launch, source, shards, tolerance=1e-5):
    """On both routes. For a source that no test changes."""
    logits, steps, tokens = expected_outputs(source)
    for by_route in launch.run(_outputs_on_both_routes, shards):
        for route, (rank_logits, rank_steps, rank_tokens) in by_route.items():
            errors = relative_error(rank_logits, logits), relative_error(rank_steps, steps)
            assert all(error < tolerance for error in errors), f"{route}: off by {errors}"
            assert rank_tokens == tokens, f"{route}: the tokens differ"


def _differences_from(direct, models, options):
    def state(route, folder, **options):
        model = load_engine(route, folder, **options).module
        return model.state_dict() | {"logits": logits_of(model)}

    expected, different = state("load", direct), []
    for route, folder in zip(cycle(ROUTES), models):
        found = state(route, folder, tp=torch.distributed.get_world_size(), **options)
        different += expected.keys() ^ found.keys()
        different += [name for name in found if not same_bits(found[name], expected[name])]
    return different


def assert_same_shares(launch, direct, models, **options):
    """Each parameter and the logits have the bits that `direct` gives. Routes alternate."""
    assert launch.run(_differences_from, direct, models, options) == [[]] * launch.size
