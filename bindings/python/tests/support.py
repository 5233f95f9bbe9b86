"""Small models, and ways to look at what a run computed and logged."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

ROLES = {"input", "weight", "output", "grad_output", "grad_input", "grad_weight"}


def mlp() -> nn.Sequential:
    """Layers "0" and "2", the same at every call."""
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 32))


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run_pass(
    model: nn.Module, input: Tensor, call: Callable[[Tensor], Tensor] | None = None
) -> list[Tensor | None]:
    """The output, the input's gradient and those of the parameters."""
    model.zero_grad()
    input = input.detach().requires_grad_()
    output = (call or model)(input)
    output.backward(randn(*output.shape, seed=99).to(output.dtype))
    return [output.detach(), input.grad, *(p.grad for p in model.parameters())]


def assert_same(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def relative_error(actual: Tensor | None, expected: Tensor | None) -> float:
    """The largest error, as a share of the largest value."""
    assert actual is not None
    assert expected is not None
    return float((actual - expected).abs().max() / expected.abs().max())


def query(sql: str, *parameters: object, database: str = "run.db") -> list[Any]:
    assert Path(database).exists()
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql, parameters).fetchall()


def logged(stat: str, step: int = 0, database: str = "run.db") -> dict[tuple[str, str], float]:
    """A statistic, by layer and tensor."""
    sql = "SELECT layer, tensor, value FROM stats WHERE stat = ? AND step = ?"
    rows = query(sql, stat, step, database=database)
    return {(layer, tensor): value for layer, tensor, value in rows}


def write_config(text: str) -> Path:
    path = Path("config.yaml")
    path.write_text(text)
    return path
