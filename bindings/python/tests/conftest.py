import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest

import fp8scope


@pytest.fixture(autouse=True)
def sandbox(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """An empty folder, no FP8SCOPE variable, and no scope left over for the next test."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FP8SCOPE_")]:
        monkeypatch.delenv(name)
    yield
    with suppress(fp8scope.Error):
        while True:
            fp8scope.close()
