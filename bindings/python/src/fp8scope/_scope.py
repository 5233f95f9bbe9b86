"""A run: its context, the modules that it has taken, and its life from opening to exit."""

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypedDict, TypeVar

import torch
from torch import Tensor, nn

from . import _capi, _convert, _ops, _watch
from ._capi import Error
from ._context import Context, RoleName, Text, encode, warn
from ._modules import Filter, survey

Paths = Text | Sequence[Text]
_Scope = TypeVar("_Scope", bound="Scope")


class Options(TypedDict, total=False):
    """The keywords of `Scope`."""

    config: Paths | None
    database: Text | None
    run: str | None
    device: str | torch.device | None
    seed: int
    inference: bool
    plugins: Paths | None
    emulate: bool
    precise_accumulation: bool
    reload_config: bool


_open_scopes: list["Scope"] = []
_taken: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def current() -> "Scope":
    """The latest scope that is still open."""
    if not _open_scopes:
        raise Error("no scope is open: call fp8scope.convert() or fp8scope.watch() first")
    return _open_scopes[-1]


@atexit.register
def _close_all() -> None:
    while _open_scopes:
        _open_scopes[-1].close()


def _join(paths: Paths | None) -> bytes | None:
    if paths is None or isinstance(paths, str | os.PathLike):
        return encode(paths)
    return encode(":".join(os.fspath(path) for path in paths))


def _settle(given: str | torch.device | None) -> torch.device:
    """The device as its tensors name it."""
    device = torch.device(given or "cpu")
    if device.type not in ("cpu", "cuda"):
        raise Error(f"fp8scope runs on cpu or cuda, not on {device}: pass device=")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return device if device.type == "cuda" else torch.device("cpu")


class Scope:
    """One training run on one device. It stays open until `close()`, the end of a `with`, or exit.

    With no `config`, `database` or `run`, here or in the FP8SCOPE_* variables, nothing is logged.
    A forward in eval() mode without gradients is a validation pass, which changes no scale or
    statistic, unless `inference` is set. The other keywords are those of f8s_options.
    """

    layers: list[str]
    """The names of the modules that are converted or watched."""
    skipped: dict[str, str]
    """The modules that hold a matrix and passed the filter but were left alone, and why."""

    def __init__(
        self,
        recipe: str = "current",
        *,
        config: Paths | None = None,
        database: Text | None = None,
        run: str | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
        inference: bool = False,
        plugins: Paths | None = None,
        emulate: bool = False,
        precise_accumulation: bool = False,
        reload_config: bool = False,
    ) -> None:
        self._context = Context(
            _settle(device),
            recipe=encode(recipe),
            config=_join(config),
            database=encode(database),
            run=encode(run),
            seed=seed,
            plugins=_join(plugins),
            flags=emulate * _capi.EMULATE
            | precise_accumulation * _capi.PRECISE_ACCUMULATION
            | reload_config * _capi.RELOAD_CONFIG,
        )
        self.layers, self.skipped = [], {}
        self._inference = inference
        self._handle = self._context.add_layer("").handle
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._undo: list[Callable[[], None]] = []
        _open_scopes.append(self)

    def convert(self, model: nn.Module, *, filter: Filter | None = None, prefix: str = "") -> None:
        """Runs the model's Linears under the recipe. `prefix` keeps two models' names apart."""
        self._take(model, filter, prefix, "converted", _convert.objection, _convert.attach)
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                # In eval() mode it bypasses its Linears for a fused kernel, unless it has a hook.
                self._undo.append(module.register_forward_pre_hook(_do_nothing).remove)

    def watch(self, model: nn.Module, *, filter: Filter | None = None, prefix: str = "") -> None:
        """Logs the tensors of the model's Linear-like modules, and changes no bit."""
        self._take(model, filter, prefix, "watched", lambda _: None, _watch.attach)

    def _take(
        self,
        model: nn.Module,
        filter: Filter | None,
        prefix: str,
        verb: str,
        object_to: Callable[[nn.Module], str | None],
        attach: Callable[[Context, str, nn.Module, bool], Callable[[], None]],
    ) -> None:
        skipped, count = {}, len(self.layers)
        for name, module, objection in list(survey(model, prefix, filter)):
            if module in self._modules:
                continue
            if module in _taken:
                raise Error(f"'{name}' belongs to another scope: close that one first")
            if reason := objection or object_to(module):
                skipped[name] = reason
                continue
            if name in self.layers:
                raise Error(f"there is already a layer called '{name}': pass a prefix")
            self._undo.append(attach(self._context, name, module, self._inference))
            self._modules.add(module)
            _taken.add(module)
            self.layers.append(name)
            self.skipped.pop(name, None)
        self.skipped |= skipped
        if skipped:
            first = "; ".join(f"{name}: {reason}" for name, reason in list(skipped.items())[:3])
            warn(f"{len(skipped)} module(s) not {verb}, as Scope.skipped lists ({first})")
        elif len(self.layers) == count:
            warn(f"nothing was {verb}: the model has no Linear, or the filter took none")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self) -> None:
        """Ends a step, after the optimizer: updates delayed scales and stores the statistics."""
        context = self._context
        only_validated = context.validated and not context.measured
        context.validated = context.measured = False
        context.call("f8s_step")
        if only_validated:
            warn(
                "this step had only validation passes (eval() mode without gradients), which are "
                "not measured: pass inference=True to measure them"
            )

    @property
    def step_number(self) -> int:
        """The number of the step under way, from 0. Set it when resuming."""
        return int(self._context.call("f8s_get_step"))

    @step_number.setter
    def step_number(self, number: int) -> None:
        self._context.call("f8s_set_step", number)

    def log(self, name: str, value: float | Tensor) -> None:
        """Logs a number, such as the loss, at this step. Reading a GPU's tensor waits for it."""
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        if value.numel() != 1:
            raise Error(f"log('{name}') takes one number, not {value.numel()}; see observe()")
        _ops.log(self._handle, name, value.detach())

    def observe(self, name: str, tensor: Tensor, role: RoleName = "output") -> None:
        """Shows the config any tensor, as the tensor `role` of a layer called `name`."""
        if not name:
            raise Error("observe() needs a name")
        if role not in _capi.ROLES:
            raise Error(f"unknown role '{role}'; the roles are {', '.join(_capi.ROLES)}")
        _watch.show(self._handle, name, role, tensor)

    def set_recipe(self, recipe: str) -> None:
        """Changes the recipe of every converted layer, from its next forward on."""
        self._context.call("f8s_set_recipe", _capi.Recipe(base=encode(recipe)))

    def save_state(self, path: Text) -> None:
        """Writes the recipe, step, seed and delayed scales, which no state_dict holds."""
        self._context.call("f8s_save_state", encode(path))

    def load_state(self, path: Text) -> None:
        """Restores them, once the model is converted."""
        self._context.call("f8s_load_state", encode(path))

    def flush(self) -> None:
        """Waits until everything so far is in the database, an unfinished step included."""
        self._context.call("f8s_flush")

    def close(self) -> None:
        """Stores what is pending, and gives every module back as it was."""
        if self in _open_scopes:
            _open_scopes.remove(self)
        while self._undo:
            self._undo.pop()()
        _taken.difference_update(self._modules)
        self._modules.clear()
        self._context.close()

    def __enter__(self: _Scope) -> _Scope:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_around(
    model: nn.Module, recipe: str, options: Options, take: Callable[[Scope], None]
) -> Scope:
    """Opens a scope on the model's device. If `take` fails, the model is as it was."""
    if options.get("device") is None:
        options["device"] = next((p.device for p in model.parameters()), None)
    scope = Scope(recipe, **options)
    try:
        take(scope)
    except BaseException:
        scope.close()
        raise
    return scope


def _do_nothing(*_: object) -> None:
    pass
