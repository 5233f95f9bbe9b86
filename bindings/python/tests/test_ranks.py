"""DDP and both FSDPs on two gloo ranks. The test starts this file once for each rank."""

import os
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ROLES, logged, mlp, randn, run_pass
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import fp8scope


def ddp(model: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model)


def fsdp1(model: nn.Module) -> nn.Module:
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp1_flat(model: nn.Module) -> nn.Module:
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def fsdp2(model: nn.Module) -> nn.Module:
    mesh = init_device_mesh("cpu", (2,))
    for module in (next(model.children()), model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = (ddp, fsdp1, fsdp1_flat, fsdp2)
TAKERS = (fp8scope.convert, fp8scope.watch)
STEPS = 2


def train(model: nn.Module, ranks: list[int]) -> torch.Tensor:
    """Trains on the mean gradient of these ranks' batches, and gives an output afterwards."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in ranks:
            input = randn(16, 32, seed=2 * step + rank).requires_grad_()
            (model(input).square().sum() / len(ranks)).backward()
        optimizer.step()
        fp8scope.step()
    output = run_pass(model, randn(16, 32, seed=9))[0]
    assert output is not None
    return output


def be_rank(rank: int) -> None:
    meeting_place = Path("rendezvous").absolute().as_uri()
    dist.init_process_group("gloo", meeting_place, timedelta(minutes=2), world_size=2, rank=rank)
    for wrap in WRAPPERS:
        for take in TAKERS:
            for wrap_first in (False, True):
                name = f"{wrap.__name__}-{take.__name__}-{wrap_first}"
                model = wrap(mlp()) if wrap_first else mlp()
                with take(model, database=f"{name}.db"):
                    output = train(model if wrap_first else wrap(model), [rank])
                torch.save(output, f"{name}.{rank}.pt")
    for take in TAKERS:  # DDP need not be the outermost wrapper
        outer = nn.ModuleDict({"module": ddp(mlp())})
        with take(outer) as scope:
            assert scope.layers == ["module.0", "module.2"]
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("ranks")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FP8SCOPE_")}
    environment |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__], cwd=folder, env=environment | {"RANK": rank})
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    return folder


@pytest.mark.parametrize("wrap_first", [False, True])
@pytest.mark.parametrize("take", TAKERS)
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_two_ranks_train_as_one_process_does(
    folder: Path, wrap: Callable[..., object], take: Callable[..., fp8scope.Scope], wrap_first: bool
) -> None:
    with take(model := mlp()):
        expected = train(model, [0, 1])
    name = folder / f"{wrap.__name__}-{take.__name__}-{wrap_first}"
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"{name}.{rank}.pt"), expected)
        amaxes = logged("cur_amax", 1, f"{name}.rank{rank}.db")
        assert set(amaxes) == {(layer, role) for layer in "02" for role in ROLES}
        assert amaxes["0", "input"] == randn(16, 32, seed=2 + rank).abs().max()


if __name__ == "__main__":
    be_rank(int(os.environ["RANK"]))
