"""Each ONNX op against ONNX Runtime.

For a long run: `python -m tools.onnx_options FIRST STOP`.
"""

import pytest

import tickwise as tw
from tests.importers.onnx.cases import CASES, case
from tests.importers.onnx.files import assert_streams_like_runtime
from tests.importers.onnx.options import check_options
from tests.support.manual import blocks
from tickwise.importers.onnx.call import LOWERINGS


@pytest.mark.parametrize("name", CASES)
def test_a_graph_streams_like_onnx_runtime(name, tmp_path):
    assert_streams_like_runtime(CASES[name], tmp_path, max_length=40, backend="torch")


@pytest.mark.parametrize("seed", range(60))
def test_any_options_of_a_window_match_onnx_runtime(seed):
    check_options(seed)


def test_same_padding_with_a_stride_streams_where_its_left_pad_is_fixed(tmp_path):
    conv = 'y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, w)'
    assert_streams_like_runtime(case(conv, w=(2, 4, 4)), tmp_path)
    with pytest.raises(tw.NotStreamable, match=r"auto_pad=SAME_UPPER.*where the input ends"):
        assert_streams_like_runtime(case(conv, w=(2, 4, 3)), tmp_path)


def test_the_op_list_is_current():
    listed = blocks("docs/onnx.md", "text")[-1].split()
    assert listed == sorted({*LOWERINGS, "CastLike", "Identity", "If", "Loop", "Scan"})
