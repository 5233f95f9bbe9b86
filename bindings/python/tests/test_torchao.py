"""torchao's emulated Float8Linear is the independent reference."""

import dataclasses

import pytest
import torch
from support import ROLES, assert_same, logged, randn, relative_error, run_pass
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8scope

RECIPES = {
    "tensorwise": "current",
    "rowwise": "rowwise",
    "rowwise_with_gw_hp": "rowwise_with_gw_hp",
}


def linear(bias: bool = True) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 144, bias=bias))


def emulated(recipe: str, bias: bool = True) -> nn.Module:
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    model: nn.Module = convert_to_float8_training(linear(bias), config=config)
    return model


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(160, 256), (3, 32, 256)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_results_are_within_1e_5(recipe: str, shape: tuple[int, ...], bias: bool) -> None:
    input = randn(*shape) * randn(256, seed=1).exp()  # channels of widely different sizes
    ours = linear(bias)
    fp8scope.convert(ours, RECIPES[recipe])
    results, expected = run_pass(ours, input), run_pass(emulated(recipe, bias), input)
    assert max(map(relative_error, results, expected)) < 1e-5
    assert relative_error(run_pass(linear(bias), input)[0], expected[0]) > 1e-2


@pytest.mark.parametrize("recipe", RECIPES)
def test_results_under_autocast_are_within_one_rounding(recipe: str) -> None:
    """torchao gets the input that autocast makes. Under autocast itself, its emulation would round
    the decoded operands again."""
    ours, theirs = linear(bias=False), emulated(recipe, bias=False)
    fp8scope.convert(ours, RECIPES[recipe])
    autocast = torch.autocast("cpu", torch.bfloat16)
    results = run_pass(ours, randn(64, 256), autocast(ours.forward))
    expected = run_pass(theirs, randn(64, 256), lambda x: theirs(x.bfloat16()))
    torch.testing.assert_close(results, expected, rtol=2**-7, atol=1e-5)


def test_float8_linear_is_watched_and_not_converted() -> None:
    model = emulated("rowwise")
    expected = run_pass(model, randn(32, 256))
    with fp8scope.watch(model, database="run.db"):
        assert_same(run_pass(model, randn(32, 256)), expected)
    assert set(logged("cur_amax")) == {("0", role) for role in ROLES}
    with pytest.warns(fp8scope.ScopeWarning, match="Float8Linear has a forward of its own"):
        fp8scope.convert(model)
