"""Commands that need no torch use part of `bench.system`."""

import subprocess
import sys

LIGHT = ["signals", "console", "processes", "namespaces", "scratch", "cache", "environment", "patching"]


def test_the_modules_that_promise_it_do_not_import_torch_or_numpy():
    imports = ", ".join(f"bench.system.{name}" for name in LIGHT)
    program = f"import sys, {imports}; print(sorted(sys.modules.keys() & {{'torch', 'numpy'}}))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
