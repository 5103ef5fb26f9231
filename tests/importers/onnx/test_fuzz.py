"""A mutated ONNX file gives a clear error or ONNX Runtime's result, quickly and in little memory.

For a long run: `python -m tools.fuzz_onnx SECONDS`.
"""

import collections

import pytest

import tickwise as tw
from tests.importers.onnx.cases import TIME, case
from tests.importers.onnx.files import run_on
from tests.importers.onnx.fuzz import (
    outcome,
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_files_give_a_clear_error_or_a_right_result(tmp_path):
    outcomes = collections.Counter(outcome(seed, tmp_path / "m.onnx") for seed in range(200))
    assert outcomes["right"] > 10 and outcomes["BadInput"] > 50


def test_an_empty_operand_of_concat_must_fit_too(tmp_path):
    body = "none = Slice(x, second, second, second) y = Concat <axis = 0> (x, none, x)"
    with pytest.raises(tw.BadInput, match="its inputs"):
        run_on(tw.compile, case(body), tmp_path)


def test_a_mask_with_a_huge_period_is_not_probed(tmp_path):
    body = f"{TIME} at = Range(zero, n, far) real = Less(at, n) y = Where(real, x, x)"
    with pytest.raises(tw.NotStreamable, match="length as a value"):
        run_on(tw.compile, case(body, far=2**31), tmp_path)
