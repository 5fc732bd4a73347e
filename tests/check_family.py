"""Builds model types tiny, and says which tensors have no rule and whether the logits are right.

    check_family.py TYPE...   those types, in real ranks at tp 2 and 3
    check_family.py           the coverage of the types that transformers has a plan for

A type with no row in the table is tried with the row that fits its tensors best.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import torch
import transformers
from record_transformers import record_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardprep import families
from shardprep.families.configs.config import LOADS_AS
from support import trial
from support.ranks import Ranks
from support.tiny_configs import TINY_CONFIGS


def planned_types():
    """The causal types for which transformers has a tensor-parallel plan."""
    types = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return [name for name in types if transformers.CONFIG_MAPPING[name].base_model_tp_plan]


def best_fit(model_type):
    """For a type that has no row."""
    schemas = {}
    record_config(transformers.CONFIG_MAPPING[model_type], schemas)
    return trial.best_fit(trial.shrunk(model_type), schemas)


def attempt(function, *arguments):
    """transformers rejects a made-up config with any kind of exception."""
    try:
        return function(*arguments)
    except Exception as error:
        return f"fails: {type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def print_coverage():
    planned = planned_types()
    left = [name for name in planned if name not in families.SUPPORTED]
    for name in left:
        fit = attempt(best_fit, name)
        print(f"{name}: {fit if isinstance(fit, str) else fit.summary}", flush=True)
    print(
        f"{len(planned) - len(left)} of the {len(planned)} causal types with a tensor-parallel "
        f"plan in transformers {transformers.__version__} are supported."
    )


def check(model_type, launches):
    """Prints its report, and returns whether all is right."""
    model_type = LOADS_AS.get(model_type, model_type)
    tiny = {name: c for name, c in TINY_CONFIGS.items() if c["model_type"] == model_type}
    if model_type in families.SUPPORTED:
        tiny = tiny or {model_type: trial.shrunk(model_type)}
        fits = {name: attempt(trial.fit_of, values) for name, values in tiny.items()}
    else:
        fits = {model_type: attempt(best_fit, model_type)}
    is_right = True
    for name, fit in fits.items():
        print(f"{name}: {fit if isinstance(fit, str) else fit.report}", flush=True)
        if isinstance(fit, str) or fit.faults:
            is_right = False
            continue
        with tempfile.TemporaryDirectory() as folder:
            verdict = attempt(trial.compare, fit, launches, Path(folder))
        print(f"  {verdict}", flush=True)
        is_right &= verdict.startswith("right")
    return is_right


def main():
    torch.set_num_threads(1)  # idle threads spin, and would take the cores from the ranks
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE")
    types = parser.parse_args().types
    if unknown := [t for t in types if LOADS_AS.get(t, t) not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no {', '.join(unknown)}")
    if not types:
        return print_coverage()
    with ExitStack() as stack:
        launches = [stack.enter_context(closing(Ranks(tp))) for tp in (2, 3)]
        verdicts = [check(model_type, launches) for model_type in types]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
