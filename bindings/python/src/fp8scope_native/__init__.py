"""The C library and the command: a package apart, so that the command does not load PyTorch."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

PREFIX = Path(__file__).parent
LIBRARY = PREFIX / "lib" / "libfp8scope.so"
COMMAND = PREFIX / "bin" / "fp8scope"


def main() -> NoReturn:
    """Replaces this process with the `fp8scope` command."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])
