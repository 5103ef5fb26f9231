"""A seeded sample of the sweep through PyTorch's `op_db`. `tools.torch_ops` runs all of it."""

import re
import subprocess
import sys

from tests.support.paths import ROOT


def test_a_sample_of_op_db_is_right_or_refused():
    command = [sys.executable, "-m", "tools.torch_ops", "--dtypes", "float32", "int64", "bool"]
    done = subprocess.run(
        [*command, "--most", "1", "--share", "0.2"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(map(int, re.findall(r"(\d+) right", done.stdout))) > 100
