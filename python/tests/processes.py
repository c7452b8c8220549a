"""An allocator is chosen once in a process, so many tests need processes of their own."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

MIB = 1 << 20


def python(*arguments, **environment):
    """Returns the output of a run that must end with status 0 and no complaint from holdfast."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "holdfast:" not in done.stderr, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout


def fresh(function, *arguments, **environment):
    """Calls a module's function in a new process. Arguments and result must be literals."""
    file = Path(inspect.getfile(function))
    program = (
        f"import sys; sys.path.insert(0, {str(file.parent)!r}); import {file.stem}\n"
        f"print(repr({file.stem}.{function.__name__}(*{arguments!r})))"
    )
    return ast.literal_eval(python("-c", program, **environment).splitlines()[-1])
