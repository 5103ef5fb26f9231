"""The manual's examples run, and its list of ops is the table's."""

import pytest

from tests.support.manual import blocks
from tickwise.ops.table import ATEN


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/continual.md", "docs/distributed.md"]
)
def test_examples_run(page):
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(code, {"__name__": "example"})


def test_the_op_list_is_current():
    own = {"pool", "recurrent"}  # stand-ins that only capture uses
    names = {name.split(".")[0] for name in ATEN if not name.startswith("_")} - own
    assert blocks("docs/ops.md", "text")[0].split() == sorted(names)
