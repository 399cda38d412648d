"""Starts the `sprucfluo` command.

Importing sprucfluo_like registers methods with torch, whose import takes seconds. Help needs none
of that, so for help the package's `__init__` is not run.
"""

import importlib.util
import sys


def main() -> None:
    if len(sys.argv) == 1 or sys.argv[-1] == "--help":
        spec = importlib.util.find_spec("sprucfluo_like")
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from sprucfluo_like.cli.main import main as run

    run()
