"""Judges one flipped config against what transformers makes of it."""

import json
import shutil
import warnings
from functools import cache

import torch
import transformers

import shardprep
from shardprep import families
from support.models import auto_class, model_with_random_weights, plain_model, prompts
from support.ranks import load_engine

_MOST_PARAMETERS = 20_000_000  # an absent size means a real model's


@torch.no_grad()
def outputs(model, images):
    inputs = prompts(model.config)
    if not images:
        inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    inputs = {key: value.to(model.device) for key, value in inputs.items()}
    decoder = {"decoder_input_ids": inputs["input_ids"]} if hasattr(model, "decoder") else {}
    result = model(**inputs, **decoder, use_cache=False)
    logits = getattr(result, "logits", result[0])[inputs["attention_mask"].bool()]
    try:
        tokens = model.generate(**inputs, max_new_tokens=2, pad_token_id=0)
    except Exception as error:  # some configs break only transformers' cache
        return logits.cpu(), type(error).__name__
    return logits.cpu(), getattr(tokens, "sequences", tokens).tolist()


def rank_outputs(shards, images):
    return outputs(load_engine("load", shards, dtype="float32").module, images)


def _attempt(function, *arguments):
    """The result or the exception: transformers rejects a config with any kind."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)
    except Exception as error:
        return error


def _meta_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config)


def _shapes(model):
    """A tied weight is listed once."""
    return {name: t.shape for name, t in [*model.named_parameters(), *model.named_buffers()]}


@cache
def _unflipped(folder):
    values = json.loads((folder / "config.json").read_text())
    model = _meta_model(folder)
    return values, _shapes(model), (vars_of(model.config), families.describe(values))


def vars_of(config):
    parts = {key: vars_of(getattr(config, key)) for key in config.sub_configs}
    return vars(config) | parts | {"_name_or_path": ""}


def _expected(folder):
    """With images, unless the flip was of their size."""
    model = plain_model(folder)
    model.set_experts_implementation("eager")  # the default takes only widths of whole words
    if "pixel_values" in prompts(model.config):
        with_images = _attempt(outputs, model, True)
        if not isinstance(with_images, Exception):
            return with_images, True
    return outputs(model, False), False


def judge(flip, base, folder, launch):
    """One of "right", "same", "refused" and "needlessly refused", or a sentence on a fault."""
    unflipped, shapes, meaning = _unflipped(base)
    if (values := flip.applied_to(unflipped)) == unflipped:
        return "same"
    shutil.rmtree(folder, ignore_errors=True)
    (source := folder / "source").mkdir(parents=True)
    (source / "config.json").write_text(json.dumps(values))
    (source / "model.safetensors").symlink_to(base / "model.safetensors")
    model = _attempt(_meta_model, source)
    if isinstance(model, Exception):
        return _verdict(source, launch, model)
    if (vars_of(model.config), _attempt(families.describe, values)) == meaning:
        return "same" if _refusal(source) is None else "needlessly refused"
    if _shapes(model) != shapes:
        if _refusal(source) is None:  # for the old weights, which may still do
            verdict = _verdict(source, launch, _attempt(_expected, source))
            if verdict != "right":
                return f"with the old weights, {verdict}"
        if model.num_parameters() > _MOST_PARAMETERS:
            return "refused"
        (source / "model.safetensors").unlink()
        saved = _attempt(lambda: model_with_random_weights(model.config).save_pretrained(source))
        (source / "generation_config.json").unlink(missing_ok=True)
        (source / "config.json").write_text(json.dumps(values))
        if isinstance(saved, Exception):
            return _verdict(source, launch, saved)
    return _verdict(source, launch, _attempt(_expected, source))


def _refusal(source):
    try:
        shardprep.plan(source, 1, gpus=1, gpu_memory="8GB")
    except shardprep.ShardprepError as error:
        return str(error)
    return None


def _verdict(source, launch, expected):
    if _refusal(source):
        return "refused" if isinstance(expected, Exception) else "needlessly refused"
    if isinstance(expected, Exception) and not (source / "model.safetensors").exists():
        return f"plan accepts what transformers can't save: {expected!r:.300}"
    values = json.loads((source / "config.json").read_text())
    tp = min(2, families.describe(values).largest_tp)
    shards = shardprep.split(source, tp, source.with_name("shards"), force=True)
    if isinstance(error := expected, Exception):
        (source / "config.json").write_text(json.dumps(families.mended(values)))
        if isinstance(expected := _attempt(_expected, source), Exception):
            return f"plan accepts what transformers rejects: {error!r:.300}"
    (logits, tokens), images = expected
    try:
        results = launch.run(rank_outputs, shards, images)
    except AssertionError as failure:
        return f"the shards fail: {str(failure)[-600:]}"
    for rank_logits, rank_tokens in results:
        if not logits.isfinite().all():
            continue
        if not (error := (rank_logits - logits).norm()) <= 1e-5 * logits.norm():
            return f"the logits are off by {error / logits.norm():.2g}"
        if rank_tokens != tokens:
            return "the tokens differ"
    return "right"
