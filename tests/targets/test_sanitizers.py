"""Random networks under GCC's sanitizers.

For a long run: `python -m tools.sanitizers FIRST STOP`.
"""

import shutil

import numpy as np
import pytest

from tests.targets.sanitizers import check_networks, check_saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_no_stray_access_and_nothing_undefined():
    check_networks("address,undefined", 1, range(3))


def test_a_threaded_pool_has_no_data_race():
    check_networks("thread", 3, [3])


@pytest.mark.parametrize("kind", ["address,undefined", "thread"])
def test_the_tuned_kernels_on_threads(kind, tuned_file, tmp_path):
    path, x, expected = tuned_file
    shutil.copy(path, tmp_path / "0.tick")
    np.save(tmp_path / "0.npy", x[..., :70])
    check_saved(kind, 3, tmp_path, {0: expected[..., :70]})
