"""Prove the plugins and the engines' layouts against the real engines, on the CPU.

python tests/check_engines.py vllm          the loader of vLLM 0.31.0
python tests/check_engines.py vllm-newest   that of the newest release
python tests/check_engines.py sglang        SGLang's loader, with a torch of its own (6 GB)
python tests/check_engines.py vllm-server   generation in `vllm serve`, once it is compiled

Each engine gets an environment under --home, which later runs use again.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.engines.environments import ENGINES, Environment


def check_loaders(environment, work, only, configs, packed):
    with ThreadPoolExecutor() as pool:
        installing = pool.submit(environment.install)
        from support.engines.cases import Cases
        from support.engines.plugin_cases import PluginCases
        from support.engines.sglang_cases import SglangCases

        layout = environment.engine.layout
        checks = {f"{layout}_loaders": (Cases, "its sharded loader", False)}
        if layout == "vllm":
            checks["vllm_plugin"] = PluginCases, "--load-format shardprep", True
        else:
            checks["sglang_plugin"] = SglangCases, "shardprep's plugin", True
        if configs or packed:
            del checks[f"{layout}_loaders"]
        for module, (kind, _, _) in checks.items():
            (work / module).mkdir()
            cases = kind(environment.engine, work / module)
            if packed:
                cases = cases.add_packed_classes(only, configs)
            else:
                cases = cases.add_published(configs) if configs else cases.add_all(only)
            (work / f"{module}.json").write_text(json.dumps(cases, default=str))
        installing.result()
    for module, (_, title, with_shardprep) in checks.items():
        print(f"{layout} {environment.version}: {title} against its default loader", flush=True)
        command = [environment.python, "-m", f"support.engines.{module}", work / f"{module}.json"]
        with (log := work / "log").open("w") as errors:
            env = environment.variables(with_shardprep)
            status = subprocess.run(command, env=env, stderr=errors).returncode
        if status:
            sys.exit(f"The check failed. The engine's log ends:\n{log.read_text()[-2000:]}")


def check_generation(environment, work):
    from support.engines import generation

    environment.install()
    environment.compile_kernels()
    generation.main(environment, work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--home", type=Path, default=Path(sys.prefix, "engines"))
    parser.add_argument("--only", nargs="+", metavar="TYPE", help="model types, for a loader")
    parser.add_argument("--configs", type=Path, help="for vLLM: folders with a config to shrink")
    parser.add_argument("--packed", action="store_true", help="each class with --quantize shards")
    options = parser.parse_args()
    if options.configs and options.engine not in ("vllm", "vllm-newest"):
        parser.error("--configs is for vllm and vllm-newest")
    sys.modules["deepspeed"] = None  # saving a model would spend seconds on importing it
    with tempfile.TemporaryDirectory() as scratch:
        environment = Environment(ENGINES[options.engine], options.home.absolute() / options.engine)
        if options.engine == "vllm-server":
            check_generation(environment, Path(scratch))
        else:
            check_loaders(environment, Path(scratch), options.only, options.configs, options.packed)
