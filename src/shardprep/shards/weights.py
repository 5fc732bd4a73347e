"""The blueprint and the encodings of a folder's weights, as they were when it was written."""

from shardprep.encodings.encoding import Encoding
from shardprep.encodings.quantizing import QUANTIZERS, quantizable
from shardprep.encodings.stacks import as_stored
from shardprep.families.blueprint import Blueprint
from shardprep.shards.manifest import Manifest


def stored_form(manifest: Manifest, blueprint: Blueprint) -> tuple[Blueprint, dict[str, Encoding]]:
    encodings = dict(manifest.encodings)
    if manifest.quantize and not encodings:  # format 1 has only scales to show for them
        stored = {entry.name: entry for entry in manifest.plan.entries}
        for name in blueprint.weights:
            if f"{name}_scale" in stored and (target := quantizable(blueprint, name, False)):
                encodings[name] = QUANTIZERS[manifest.quantize].encoding(*target, True)
    shapes = {name: encoding.shape for name, encoding in encodings.items()}
    return (as_stored(blueprint, encodings, shapes) if encodings else blueprint), encodings
