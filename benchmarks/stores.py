"""A split from bucket to bucket, beside each client's own copy of the same bytes.

fsspec runs only when `--only` picks it, and needs s3fs. That pins botocore, so it may have a
virtual environment of its own: name its interpreter in S3FS_PYTHON.
"""

import os
import re
import shutil
import sys
from collections import defaultdict

from benchmarks import buckets, measure, models

# Each takes the source, the output and a folder on the disk.
_OBSTORE = """
import pathlib, sys, obstore
from obstore.store import from_url
source, output = (from_url(url, client_options={"allow_http": True}) for url in sys.argv[1:3])
names, disk = [meta["path"] for meta in obstore.list(source).collect()], pathlib.Path(sys.argv[3])
for name in names:
    with open(disk / name, "wb") as file:
        file.writelines(obstore.get(source, name))
    obstore.put(output, name, disk / name)
    (disk / name).unlink()
"""
_FSSPEC = """
import os, sys, fsspec
store, (source, output, disk) = fsspec.filesystem("s3"), sys.argv[1:]
for name in map(os.path.basename, store.ls(source)):
    store.get_file(f"{source}/{name}", f"{disk}/{name}")
    store.put_file(f"{disk}/{name}", f"{output}/{name}")
    os.unlink(f"{disk}/{name}")
"""


def _contenders(source, output, disk):
    split = [*measure.SHARDPREP, "split", "--model", source, "--output", output, "--tp"]
    python, places = sys.executable, [source, output, disk]
    return {
        "split, tp=2": [*split, 2],
        "split, tp=8": [*split, 8],
        "obstore: download, then upload": [python, "-c", _OBSTORE, *places],
        "fsspec: download, then upload": [
            os.environ.get("S3FS_PYTHON", python),
            *("-c", _FSSPEC, *places),
        ],
    }


def main(options):
    layers, disk = options.layers or 4, options.work / "downloads"
    model = models.generate(options.work / f"opt-{layers}", models.opt_13b(layers))
    size, results = measure.size_of(model), defaultdict(list)
    disk.mkdir(exist_ok=True)
    with buckets.serving(model, options.work) as (server, source):
        commands = _contenders(source, output := server.new_bucket(), disk)
        labels = [label for label in commands if re.search(options.only or "^(?!fsspec)", label)]
        for _, label in measure.in_shuffled_rounds(labels, options.repeats):
            os.sync()
            results[label].append(measure.timed(commands[label]))
            measure.print_progress("warm", label, results[label][-1][0])
            stored = server.client.list_objects_v2(Bucket=output[5:])["Contents"]
            assert sum(entry["Size"] for entry in stored) > 0.99 * size
            buckets.empty(server, output)
    shutil.rmtree(disk)
    rows = []
    for label in labels:
        seconds, peaks = zip(*results[label], strict=True)
        rows.append([label, measure.spread(seconds), f"{max(peaks):.0f}"])
    title = f"{size / 1e9:.1f} GB from one bucket to another, MinIO on loopback"
    measure.print_table(title, ["", "Seconds", "Peak MB"], rows)
