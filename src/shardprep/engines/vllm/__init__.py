"""vLLM's plugin. Every process of every vLLM beside us imports this, so it stays light."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_LOADERS = "vllm.model_executor.model_loader"


def register() -> None:
    """Adds `--load-format shardprep`, but only once vLLM itself imports its loaders."""
    if _LOADERS in sys.modules:
        _register_now()
    elif _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)


def _register_now() -> None:
    try:
        import_module("shardprep.engines.vllm.model_loader")
    except Exception:  # a vLLM that we don't fit must still serve its other users
        import_module("vllm.logger").init_logger("vllm.plugins").exception(
            "--load-format shardprep is not available with this release of vLLM."
        )


class _AfterImport:
    """A finder that leaves the finding to the others, and registers when the module has run."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _LOADERS:
            return None
        sys.meta_path.remove(cls)
        try:
            spec = find_spec(name)
        finally:
            sys.meta_path.insert(0, cls)  # a search for the module need not be its import
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                sys.meta_path.remove(cls)
                _register_now()

            spec.loader.exec_module = run_and_register  # type: ignore[method-assign]
        return spec
