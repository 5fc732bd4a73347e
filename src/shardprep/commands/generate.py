"""`shardprep generate`."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from shardprep.base.dtypes import NAMES, parse_dtype
from shardprep.base.errors import ShardprepError, UsageError, explaining_os_errors, require_extra
from shardprep.loader.read_ahead import ReadAhead, likely_files
from shardprep.loader.source import Adapters, LoadOptions, StoredModel
from shardprep.storage.addresses import StrPath


@explaining_os_errors()
def generate(
    shards: StrPath,
    prompt: str,
    *,
    max_new_tokens: int = 128,
    raw: bool = False,
    revision: str | None = None,
    tp: int | None = None,
    quantize: str | None = None,
    adapter: Adapters = None,
    dtype: str | None = None,
    config: StrPath | None = None,
    verify: bool = True,
) -> str:
    """Start one DeepSpeed process for each rank, and return the model's answer to `prompt`.

    The prompt goes through the tokenizer's chat template, if there is one, unless `raw`. The other
    arguments are as for `load`, but a checkpoint's default tp is as many GPUs as it can use.
    """
    if max_new_tokens < 1:
        raise UsageError("--max-new-tokens must be at least 1.")
    if re.search("[\ud800-\udfff]", prompt):  # how Python keeps bytes that it could not decode
        raise UsageError(
            "The prompt is not UTF-8 text. Convert it, as with `iconv -f latin1 -t utf-8`."
        )
    require_extra("deepspeed")
    options = LoadOptions(shards, tp, None, quantize, adapter, config, revision, verify=verify)
    stored = StoredModel(options.open(), options)
    loading = {
        "path": os.fspath(shards),
        "revision": revision,
        "tp": tp,
        "quantize": quantize,
        "adapter": [os.fspath(one) for one in options.adapters],
        "dtype": dtype and NAMES[parse_dtype(dtype)],
        "config": config and os.fspath(config),
        "verify": verify,
    }
    request = {
        "loading": loading,
        "prompt": prompt,
        "max_new_tokens": max_new_tokens,
        "raw": raw,
        "stored_tp": stored.manifest and stored.manifest.plan.tp,
        "largest_tp": stored.largest_tp(),
    }
    with tempfile.TemporaryDirectory() as name, closing(ReadAhead()) as read_ahead:
        folder = Path(name)
        (folder / "request.json").write_text(json.dumps(request))
        read_ahead.start(likely_files(shards, every_rank=True)[0])
        if status := _run_ranks(folder):
            cause = "The system ran out of memory: use a larger machine." if status == -9 else ""
            raise ShardprepError(
                f"The ranks' parent ended with status {status}. {cause or 'Its output is above.'}"
            )
        result = json.loads((folder / "result.json").read_bytes())
    if "error" in result:
        raise ShardprepError(result["error"])
    return str(result["text"])


def _run_ranks(folder: Path) -> int:
    """The status of their parent, which imports for all. None of them outlives this call."""
    # -P keeps the current folder, which may be a downloaded model, off the import path.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "shardprep.engines.deepspeed.generate_rank", str(folder)],
        env={"TRANSFORMERS_VERBOSITY": "error", **os.environ},
        stdin=subprocess.PIPE,  # closes when this process ends, however it ends
        stdout=subprocess.DEVNULL,  # DeepSpeed's log
        process_group=0,  # Ctrl-C is for this process, which then ends them quietly
    ) as parent:
        try:
            return parent.wait()
        finally:
            parent.kill()
