"""Random networks under GCC's sanitizers.

For a long run: `python -m tools.sanitizers FIRST STOP`.
"""

import pytest

from tests.targets.sanitizers import check_networks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_no_stray_access_and_nothing_undefined():
    check_networks("address,undefined", 1, range(3))


def test_a_threaded_pool_has_no_data_race():
    check_networks("thread", 3, [3])
