"""Trains a small classifier on scikit-learn's digits, with autodiff and Adam on two replicas.

An epoch is one native call. Needs `pip install scikit-learn`.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

import tickwise.popxl as popxl
from tickwise.popxl import ops
from tickwise.popxl.ops import var_updates

WIDTHS = (64, 64, 10)
LEARNING_RATE, BETAS, EPSILON = 1e-2, (0.9, 0.999), 1e-8


def first_weights(widths: Sequence[int], rng: np.random.Generator) -> list[np.ndarray]:
    """A matrix and a bias for each layer."""
    return [
        array.astype(np.float32)
        for inputs, outputs in pairwise(widths)
        for array in (rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs))
    ]


def logits_of(x: popxl.Tensor, weights: Sequence[popxl.Tensor]) -> popxl.Tensor:
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = ops.relu(x @ matrix + bias)
    return x @ weights[-2] + weights[-1]


def loss_of(x: popxl.Tensor, labels: popxl.Tensor, weights: list[popxl.Tensor]) -> popxl.Tensor:
    return ops.nll_loss(ops.softmax(logits_of(x, weights), axis=1), labels)


class Trainer:
    """Each run takes `steps` steps, in each of which every replica gets `batch` samples."""

    def __init__(self, weights: Sequence[np.ndarray], batch: int, steps: int, replicas: int):
        ir = popxl.Ir(replication=replicas)
        ir.num_host_transfers = steps
        with ir.main_graph:
            self.images = popxl.h2d_stream((batch, len(weights[0])), popxl.float32, "images")
            self.labels = popxl.h2d_stream((batch,), popxl.int32, "labels")
            self.losses = popxl.d2h_stream((), popxl.float32, "losses")
            self.weights = [popxl.variable(w, name="weight") for w in weights]
            state = [
                self.weights,
                [popxl.variable(np.zeros_like(w), name="mean") for w in weights],
                [popxl.variable(np.zeros_like(w), name="square") for w in weights],
                [popxl.variable(0, name="steps") for _ in weights],
            ]
            ops.repeat(ir.create_graph(self.step, *state), steps, *state)
        self.session = popxl.Session(ir)

    def step(
        self,
        weights: list[popxl.TensorByRef],
        means: list[popxl.TensorByRef],
        squares: list[popxl.TensorByRef],
        counts: list[popxl.TensorByRef],
    ) -> None:
        x, labels = ops.host_load(self.images), ops.host_load(self.labels)
        forward = popxl.gir().create_graph(loss_of, x, labels, weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:])
        call = ops.call_with_info(forward, x, labels, weights)
        ops.host_store(self.losses, call.outputs[0])
        gradients = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(call))
        for w, own, m, v, count in zip(weights, gradients, means, squares, counts, strict=True):
            gradient = ops.collectives.replicated_all_reduce(own, "mean")
            var_updates.accumulate_moving_average_(m, gradient, BETAS[0])
            var_updates.accumulate_moving_average_square_(v, gradient, BETAS[1])
            direction = var_updates.adam_updater(
                m, v, time_step=count, beta1=BETAS[0], beta2=BETAS[1], epsilon=EPSILON
            )
            var_updates.accumulate_(w, direction, -LEARNING_RATE)


def predict(images: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    ir = popxl.Ir()
    with ir.main_graph:
        given = popxl.h2d_stream(images.shape, popxl.float32)
        best = ops.argmax(logits_of(ops.host_load(given), [*map(popxl.constant, weights)]), dim=1)
        classes = popxl.d2h_stream(best.shape, best.dtype)
        ops.host_store(classes, best)
    with popxl.Session(ir) as session:
        return session.run({given: images})[classes]


def main(epochs: int = 20, batch: int = 16, replicas: int = 2, seed: int = 0) -> float:
    """The accuracy on the fifth of the digits that is held out."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, rng = images / 16, np.random.default_rng(seed)
    held_out, training = np.split(rng.permutation(len(images)), [len(images) // 5])
    steps = len(training) // (replicas * batch)
    trainer = Trainer(first_weights(WIDTHS, rng), batch, steps, replicas)
    with trainer.session as session:
        for epoch in range(1, epochs + 1):
            picks = rng.choice(training, (steps, replicas, batch), replace=False)
            outputs = session.run({trainer.images: images[picks], trainer.labels: labels[picks]})
            print(f"epoch {epoch:2}: loss {outputs[trainer.losses].mean():.4f}")
    weights = [session.get_tensor_data(w) for w in trainer.weights]
    accuracy = float(np.mean(predict(images[held_out], weights) == labels[held_out]))
    print(f"accuracy on {len(held_out)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
