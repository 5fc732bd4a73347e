"""What the commands print."""

import textwrap

from shardprep.base.dtypes import NAMES
from shardprep.base.errors import printable
from shardprep.base.file_names import MANIFEST
from shardprep.base.sizes import format_size
from shardprep.commands.info import usage_of
from shardprep.commands.plan import Report, TensorKind
from shardprep.launch.commands import Whereabouts, commands_for_shards, instruction_lines
from shardprep.launch.nodes import parallelism_of
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.opening import open_location

_NOTABLE_SHARE = 0.005  # of the weights
_ON_NODES = (
    "Then start one engine on every node. Each needs shardprep beside it, and the same folder.\n"
    "Set HEAD to the first node's address, and NODE to each node's number in its replica, from 0."
)
_LABELS = {
    "deepspeed": "DeepSpeed",
    "vllm": "vLLM",
    "vllm_workers": "vLLM, on the others",
    "sglang": "SGLang",
}


def split_summary(folder: StrPath) -> str:
    manifest = read_manifest(location := open_location(folder, (MANIFEST,)))
    plan, shares = manifest.plan, manifest.plan.without_carried.rank_bytes()
    usage = usage_of(manifest, location)
    precision = _precision(NAMES[manifest.dtype], manifest.encoding_names)
    stored = f" Compressed, it takes {format_size(manifest.disk_bytes)}." * manifest.compressed
    lines = [
        f"{folder}: tp={plan.tp}, {precision}, {format_size(sum(plan.rank_bytes()))} in all, "
        f"{format_size(max(shares))} on the fullest rank.{stored}",
        "",
        usage.launch,
        "",
        textwrap.indent(usage.script, "    "),
        usage.shortcut,
        *instruction_lines(*commands_for_shards(location, manifest, Whereabouts.of(location))),
    ]
    return printable("\n".join(lines))


def plan_table(report: Report) -> str:
    lines = [
        f"{report['model']}: {report['model_type']}, {format_size(report['weight_bytes'])} in "
        f"{_precision(report['dtype'], report['encodings'])}. {_sizes(report)}".rstrip(),
        "",
        _table(_deployment_rows(report) if report["nodes"] else _tp_rows(report)),
        "",
        _verdict(report),
        *_reading(report),
        *report["notes"],
    ]
    if report["tensors"]:
        header = ["tensor", "count", "dtype", "shape", "cut"]
        lines += ["", _table([header, *map(_tensor_row, report["tensors"])], left=(0, 2, 3, 4))]
    costly = [
        f"{row['name']} is copied, which adds {format_size(row['extra_bytes'])}, because "
        f"{row['reason']}."
        for row in report["copied"]
        if row["extra_bytes"] > _NOTABLE_SHARE * report["weight_bytes"]
    ]
    lines += ["", *costly] if costly else []
    return printable("\n".join([*lines, *_next_steps(report)]))


def _tp_rows(report: Report) -> list[list[str]]:
    gpus, largest = report["gpus"], report["largest_tp"]
    rows = [["tp", "weights per rank", "KV cache per token", "disk"]]
    rows[0] += ["fits", "replicas", "context tokens"] if gpus else []
    for option in report["options"]:
        tp = option["tp"]
        usual = tp <= 8 or largest % tp == 0 or tp in (gpus, report["recommended_tp"])
        if usual or len(report["options"]) == 1:
            sizes = option["rank_bytes"], option["kv_bytes_per_token"], option["disk_bytes"]
            rows.append([str(tp), *map(format_size, sizes)])
            if option["fits"]:
                rows[-1] += ["yes", str(option["replicas"]), f"{option['context_tokens']:,}"]
            elif gpus:
                rows[-1] += ["too few GPUs" if tp > gpus else "no", "", ""]
    return rows


def _deployment_rows(report: Report) -> list[list[str]]:
    """Those on as many nodes as the recommended one, after the largest tp on a single node."""
    rows = [["nodes", "tp", "stages", "weights per GPU", "fits", "replicas", "context tokens"]]
    found, best = report["deployments"], report["recommended"]
    span = best["nodes"] if best else max((one["nodes"] for one in found), default=1)
    plain = [one for one in found if one["nodes"] == one["stages"] == 1]
    spanning = [one for one in found if one["nodes"] == span]
    shown = [best, *plain] if span == 1 else [*plain[-1:], *spanning]
    arrangements = [parallelism_of(one) for one in found]
    for one in found:
        if one in shown:
            is_apart = arrangements.count(parallelism_of(one)) > 1  # the engines' sizes differ
            whose = f" in {one['engines'][0]}" if is_apart else ""
            sizes = [one["nodes"], one["tp"], one["stages"], format_size(one["rank_bytes"]) + whose]
            room = ["yes", one["replicas"], f"{one['context_tokens']:,}"]
            rows.append([*map(str, sizes + (room if one["context_tokens"] else ["no", "", ""]))])
    return rows


def _reading(report: Report) -> list[str]:
    if not (reads := report["node_read_bytes"]):
        return []
    sizes, tp = list(map(format_size, reads)), report["recommended_tp"]
    each = f"Each node reads at most {sizes[0]}"
    if len(set(sizes)) > 1:
        each = f"In order, a replica's nodes read at most {', '.join(sizes[:-1])} and {sizes[-1]}"
    return [f"Split for tp={tp}. {each}."]


def _next_steps(report: Report) -> list[str]:
    """Only commands for several nodes need to be told apart by more than their first word."""
    commands, lines = dict(report["commands"]), []
    if first := [f"    {commands.pop(step)}" for step in ("split", "pull") if step in commands]:
        lines += ["", *first]
    if any(' --node-rank "$NODE"' in line for line in commands.values()):
        lines += ["", _ON_NODES, ""]
        for name, line in commands.items():
            where = ", on the first node" if f"{name}_workers" in commands else ""
            lines += [f"{_LABELS[name]}{where}:", f"    {line}"]
    elif commands:
        lines += ["", "Then start one of these, with shardprep installed beside the engine.", ""]
        lines += [f"    {line}" for line in commands.values()]
    return lines + ["", *report["advice"]] * bool(report["advice"])


def _precision(dtype: str, encodings: list[str]) -> str:
    return f"{dtype} with {' and '.join(encodings)} weights" if encodings else dtype


def _sizes(report: Report) -> str:
    if report["nodes"]:
        return ""
    if isinstance(allowed := report.get("allowed_tp"), list):
        return f"In this layout, tp can be {', '.join(map(str, allowed))}."
    return f"Any tp from 1 to {report['largest_tp']} works."


def _verdict(report: Report) -> str:
    if not (report["gpu_bytes"] and report["headroom_bytes"]):
        return "To see what fits, add --gpus and --gpu-memory."
    nodes = report["nodes"]
    hardware = (
        f"On {f'{_counted(nodes)} of ' if nodes else ''}{report['gpus']} x "
        f"{format_size(report['gpu_bytes'])}, keeping {format_size(report['headroom_bytes'])} of "
        + ("each GPU for the engine" if nodes else "each for the CUDA context and activations")
    )
    if best := report["recommended"]:
        stages = f" in {best['stages']} stages" * (best["stages"] > 1)
        experts = ", with whole experts" * best["whole_experts"]
        replicas = f", for each of {best['replicas']} replicas" * (best["replicas"] > 1)
        where = f" on {_counted(best['nodes'])}{replicas}"
        return f"{hardware}: use tp={best['tp']}{stages}{where}{experts}."
    if report["recommended_tp"]:
        return f"{hardware}: use --tp {report['recommended_tp']}."
    return f"{hardware}: it does not fit. Try {' or '.join(report['cures'])}."


def _counted(nodes: int) -> str:
    return f"{nodes} node{'s' * (nodes > 1)}"


def _tensor_row(kind: TensorKind) -> list[str]:
    cut = "copied"
    if sizes := kind["rank_sizes"]:
        each = f"{sizes[0]} each" if len(set(sizes)) == 1 else ", ".join(map(str, sizes))
        cut = f"axis {kind['axis']}: {each}"
    return [kind["name"], str(kind["count"]), kind["dtype"], str(kind["shape"]), cut]


def _table(rows: list[list[str]], left: tuple[int, ...] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{c:{'<' if i in left else '>'}{widths[i]}}" for i, c in enumerate(row)).rstrip()
        for row in rows
    )
