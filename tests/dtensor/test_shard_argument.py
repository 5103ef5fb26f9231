import pytest
import torch

import tickwise as tw
from tickwise import dtensor


@pytest.mark.parametrize("mesh", [None, {"x": 2}, dtensor.Mesh])
def test_shard_refuses_what_is_no_mesh(mesh):
    program = tw.compile(torch.nn.AvgPool1d(2), torch.zeros(1, 8), backend="torch")
    with pytest.raises(TypeError, match=f"^mesh: expected a Mesh, got {type(mesh).__name__}$"):
        program.shard(mesh, "x", 2)
