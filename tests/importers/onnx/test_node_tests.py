"""A sample of ONNX's own node tests. For all of them: `python -m tools.onnx_node_tests`."""

import collections
import random

import pytest

from tests.importers.onnx.node_tests import forms, kind_of, node_tests, outcome, samples


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_node_test_of_each_op_is_right_or_refused(tmp_path):
    choices, by_op, counts = random.Random(0), collections.defaultdict(list), collections.Counter()
    for test in node_tests():
        by_op[test.node.op_type].append(test)
    for tests in by_op.values():
        for sample in samples(choices.choice(tests)):
            constant, *live = forms(sample)
            for form in [constant, *choices.sample(live, min(len(live), 1))]:
                print(sample.name, sample.opset, form)
                counts[kind_of(form), outcome(sample, form, tmp_path / "model.onnx")] += 1
    assert counts["constant", "right"] > 600
    assert min(counts["fixed", "right"], counts["streamed", "right"]) > 150
