"""One job through `generate`, for what the paged cache can't run. Every rank calls it."""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from shardprep.server.engine.sampling import Writing, advance, score
from shardprep.server.wire import Job, Output

Report = Callable[[Output], bool]  # answers whether the job has been cancelled


def leave_sampling_to_us(model: Any) -> None:
    """Then `generate` hands over the logits untouched, and stops only when it is told to."""
    stored = model.generation_config
    kept = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
    model.generation_config = transformers.GenerationConfig(
        **{name: getattr(stored, name) for name in kept}
    )


def run_alone(model: Any, job: Job, report: Report) -> None:
    """All ranks draw the same tokens from the seed, and share any stop or error."""
    try:
        _generate(model, job, report)
    except Exception as error:
        if isinstance(error, getattr(torch, "AcceleratorError", ())):  # the GPU's context is lost
            raise
        report(Output(job.id, error=f"{type(error).__name__}: {error!s:.500}"))


def _generate(model: Any, job: Job, report: Report) -> None:
    ids = torch.tensor([job.prompt], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name, value in (safetensors.torch.load(job.media) if job.media else {}).items():
        inputs[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
    if job.scores_prompt:
        logits = model(**inputs, use_cache=False).logits[0]
        report(Output(job.id, prompt=score(logits, job.prompt[1:], job.top_logprobs or 0)))
    writing, is_over = Writing(job, model.device), False

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        nonlocal is_over
        [output] = advance([writing], logits)
        is_over = is_over or report(output) or output.finish is not None
        forced = torch.zeros_like(logits)
        forced[0, writing.made[-1]] = 1
        return forced

    def stop(tokens: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([is_over], device=tokens.device)

    model.generate(
        **inputs,
        max_new_tokens=job.max_tokens,
        logits_processor=transformers.LogitsProcessorList([choose]),
        stopping_criteria=transformers.StoppingCriteriaList([stop]),
    )
