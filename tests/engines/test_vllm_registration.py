"""What the plugin costs a vLLM that does not use it. check_engines.py runs it in real vLLM."""

import sys
from importlib.metadata import entry_points

from support.processes import run

REGISTER = "import sys, shardprep.engines.vllm as plugin; plugin.register(); plugin.register()"


def test_vllm_finds_it():
    (plugin,) = entry_points(group="vllm.general_plugins", name="shardprep")
    assert plugin.load().__module__ == "shardprep.engines.vllm"


def test_it_imports_no_library():
    script = f"import sys; before = {{*sys.modules}}; {REGISTER}; print(*{{*sys.modules}} - before)"
    imported = {name.split(".")[0] for name in run([sys.executable, "-c", script]).stdout.split()}
    assert imported - sys.stdlib_module_names == {"shardprep"}


def test_a_vllm_that_it_does_not_fit_still_starts(tmp_path):
    (loaders := tmp_path / "vllm/model_executor/model_loader").mkdir(parents=True)
    (loaders / "__init__.py").write_text("")
    (tmp_path / "vllm/logger.py").write_text("from logging import getLogger as init_logger")
    script = f"{REGISTER}; sys.path.insert(0, sys.argv[1]); import vllm.model_executor.model_loader"
    assert "shardprep is not available" in run([sys.executable, "-c", script, tmp_path]).stderr
