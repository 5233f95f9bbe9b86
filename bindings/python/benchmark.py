"""fp8scope against PyTorch and torchao, in one process and on the same threads.

pip install torchao
python benchmark.py
"""

import argparse
import copy
import dataclasses
import math
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from ctypes import c_void_p
from pathlib import Path

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8scope
from fp8scope import _capi

Work = Callable[[], object]
SIDE, TOKENS, WIDTH = 4096, 2048, 1024
RECIPES = {
    "current": "tensorwise",
    "rowwise": "rowwise",
    "rowwise_with_gw_hp": "rowwise_with_gw_hp",
}
CAST_CONFIG = """
cast:
  LogTensorStats: {stats: [min, max, mean, std, l1_norm, l2_norm, cur_amax]}
  LogFp8TensorStats: {tensors: [input], stats: [underflows%, mse]}
"""


@dataclasses.dataclass
class Race:
    name: str
    ours: Work
    rivals: dict[str, Work]
    target: float

    def warm_up(self) -> None:
        for work in 2 * [self.ours, *self.rivals.values()]:
            work()

    def run(self, rounds: int) -> None:
        """The runners take turns, so that whatever disturbs one disturbs all."""
        works = [self.ours, *self.rivals.values()]
        times = [[milliseconds(work) for work in works] for _ in range(rounds)]
        ours, *rivals = map(statistics.median, zip(*times, strict=True))
        for rival, theirs in zip(self.rivals, rivals, strict=True):
            verdict = "" if theirs / ours >= self.target else " (missed)"
            figures = f"{ours:.1f} | {rival} | {theirs:.1f} | {theirs / ours:.2f}x"
            print(f"| {self.name} | {figures} | {self.target:g}x{verdict} |", flush=True)


def milliseconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def cast_with_statistics(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    amax = x.abs().max()
    scale = 448 / amax
    codes = (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    decoded = codes.float() * (1 / scale)
    return codes, {
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std": x.std(),
        "l1_norm": x.abs().sum(),
        "l2_norm": x.square().sum().sqrt(),
        "cur_amax": amax,
        "underflows%": ((x != 0) & (decoded == 0)).sum() * (100 / x.numel()),
        "mse": (decoded - x).square().mean(),
    }


def cast_race(folder: Path) -> Race:
    """Python has no lone quantizer, so this drives the C one."""
    (folder / "cast.yaml").write_text(CAST_CONFIG)
    scope = fp8scope.Scope(config=folder / "cast.yaml", database=folder / "cast.db")
    context, quantizer, codes = scope._context, c_void_p(), c_void_p()
    options = _capi.QuantizerOptions(rowwise=b"e4m3/tensor")
    context.call("f8s_quantizer_create", b"cast", options, quantizer)
    context.call("f8s_quantized_create", codes)
    x = torch.randn(SIDE, SIDE) + 0.1
    compiled = torch.compile(cast_with_statistics, fullgraph=True)

    def ours() -> None:
        _capi.library.f8s_quantize(quantizer, context.matrix(x, "input"), codes)
        scope.step()

    ours()
    scope.flush()
    with closing(sqlite3.connect(folder / "cast.db")) as database:
        logged = dict(database.execute("SELECT stat, value FROM stats"))
    for name, value in compiled(x)[1].items():
        if not math.isclose(logged[name], value, rel_tol=1e-3):
            raise SystemExit(f"the two disagree on {name}: {logged[name]} and {value}")
    rivals: dict[str, Work] = {"`torch.compile`": lambda: compiled(x)}
    return Race(f"cast with nine statistics, {SIDE}x{SIDE}", ours, rivals, 10)


def linear_race(folder: Path, recipe: str) -> Race:
    x, gradient = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randn(TOKENS, WIDTH)
    model = nn.Linear(WIDTH, WIDTH)
    scope = fp8scope.convert(model, recipe, database=folder / f"{recipe}.db")
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(RECIPES[recipe]), emulate=True)
    rival = convert_to_float8_training(nn.Linear(WIDTH, WIDTH), config=config)
    compiled = copy.deepcopy(rival)
    compiled.compile(fullgraph=True)

    def train(module: nn.Module) -> None:
        torch.autograd.grad(module(x), [x, *module.parameters()], gradient)

    def ours() -> None:
        train(model)
        scope.step()

    rivals: dict[str, Work] = {
        "torchao, eager": lambda: train(rival),
        "torchao, compiled": lambda: train(compiled),
    }
    return Race(f"watched Linear, `{recipe}`", ours, rivals, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="fp8scope against PyTorch and torchao.")
    parser.add_argument("--rounds", type=int, default=11, help="of which the median is shown")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        races = [cast_race(Path(folder)), *(linear_race(Path(folder), r) for r in RECIPES)]
        for race in races:
            race.warm_up()
        print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n", flush=True)
        print("| Work | fp8scope, ms | Against | ms | Speed-up | Target |")
        print("|---|--:|---|--:|--:|--:|")
        for race in races:
            race.run(rounds)
        for _ in races:
            fp8scope.close()


if __name__ == "__main__":
    main()
