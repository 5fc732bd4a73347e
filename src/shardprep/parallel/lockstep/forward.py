"""Lets a replica's ranks into a forward pass only together, and only on the same inputs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
import transformers
from torch import nn

from shardprep.base.errors import ShardprepError
from shardprep.families.blueprint import Blueprint, Role
from shardprep.parallel.ranks.fingerprint import fingerprint, mark_caches
from shardprep.parallel.ranks.world import Group

DIFFERENT_INPUTS = (
    "was given different inputs or options from rank 0 of its replica. A replica's ranks compute "
    "one result together: make the same calls on all of them, in the same order and with the same "
    "prompts, for instance by broadcasting from rank 0."
)
_LOCKSTEP = "_shardprep_lockstep"
_UNFINISHED = 0  # the history of a cache whose forward pass raised


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """On this instance only. `wrapper` gets the method, and then its arguments."""
    method = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(wrapper, method), method))


@contextmanager
def unchecked(model: Any) -> Iterator[None]:
    """For a caller that keeps the ranks in step itself. A rank that raises frees no other."""
    lockstep: Lockstep | None = vars(model).get(_LOCKSTEP)
    if lockstep is None:
        yield
        return
    with lockstep.agreed_pass(), lockstep._group.collectives.apart():
        yield


class _Thread(threading.local):
    in_pass = False


class Lockstep:
    def __init__(
        self, model: Any, blueprint: Blueprint, group: Group, require_loaded: Callable[[], None]
    ) -> None:
        self.agreement, self._require_loaded = group.agreement, require_loaded
        self.next_pass_is_agreed = False  # set by a decoding step that has just compared its tokens
        self._model, self._group, self._thread = model, group, _Thread()
        self._serial = next(group.serials)  # two models may share a group
        vars(model)[_LOCKSTEP] = self
        for path, module in _modules_that_communicate(model, blueprint).items():
            wrap_method(module, "forward", partial(self._forward, path, module))

    def call(
        self, body: Callable[[], Any], outcome: Callable[[Any], object] = lambda _: None
    ) -> Any:
        self._require_loaded()
        with self.agreement.turn:
            if any(manager.is_running() for manager in self._group.batch_managers):
                raise ShardprepError(
                    "A continuous batching manager is running on these ranks. Add the request to "
                    "it, or stop it first."
                )
            return self.agreement.call(body, outcome)

    def require_same_inputs(self, entry: str, inputs: object) -> int:
        """Returns their fingerprint."""
        device = self._model.device.type
        autocast = torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device))
        digest = fingerprint([self._serial, entry, self._model.training, autocast, inputs])
        self.agreement.require_same(digest, DIFFERENT_INPUTS)
        return digest

    @contextmanager
    def agreed_pass(self) -> Iterator[None]:
        """Within it, this thread's modules run unchecked."""
        self._thread.in_pass = True
        try:
            yield
        finally:
            self._thread.in_pass = False

    def checked(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """For a compiled form of the whole model, so that the check stays outside its graph."""
        return partial(self._forward, "", self._model, forward)

    def _forward(
        self, path: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            if not path and not self.agreement.in_call:
                self._check_outside_the_graph([args, kwargs])
            return forward(*args, **kwargs)
        if self._thread.in_pass:
            return forward(*args, **kwargs)
        # Beyond its hidden states, an inner layer may take what differs by head, such as biases.
        whole = isinstance(module, transformers.PreTrainedModel)
        inputs = [args, kwargs] if whole else args[:1] or kwargs.get("hidden_states", kwargs)
        return self._pass(path, inputs, partial(forward, *args, **kwargs))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check_outside_the_graph(self, inputs: object) -> None:
        """For a model that the script has compiled."""
        self._pass("", inputs, lambda: None)

    def _pass(self, path: str, inputs: object, forward: Callable[[], Any]) -> Any:
        def run() -> Any:
            agreed, self.next_pass_is_agreed = self.next_pass_is_agreed, False
            history = _UNFINISHED if agreed else self.require_same_inputs(path, inputs)
            mark_caches(inputs, _UNFINISHED)
            with self.agreed_pass():
                outputs = forward()
            mark_caches([inputs, outputs], history)
            self.agreement.signals.release()
            return outputs

        return self.call(run)


def _modules_that_communicate(model: nn.Module, blueprint: Blueprint) -> dict[str, nn.Module]:
    """Those that hold a sum or a gather, and whose input is the same on every rank."""
    roles = {blueprint.bare(f"{name}."): role for name, role in blueprint.roles.items()}
    paths: dict[nn.Module, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if role := roles.get(blueprint.bare(f"{path}.")):
            names = path.split(".")
            for depth in range(len(names)):
                parent = ".".join(names[:depth])
                paths.setdefault(model.get_submodule(parent), parent)
            if role in (Role.EMBEDDING, Role.HEAD):
                paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}
