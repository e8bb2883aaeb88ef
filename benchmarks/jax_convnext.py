"""A Flax ConvNeXt training step in bfloat16, as it is and under convtune.jax.tuned.

The widths are ConvNeXt-T's, with a third of its blocks unless --depths says otherwise. Times are
medians of wall time, the two taking turns. The loss and the gradients are checked against XLA's.

    python benchmarks/jax_convnext.py [--batch 128] [--depths 3 3 9 3] [--small]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import convtune.jax

CLASSES, ROUNDS, TOLERANCE = 1000, 5, 0.1
OPTIMIZER = optax.sgd(1e-3, momentum=0.9)


class ConvNeXt(nn.Module):
    widths: Sequence[int]
    depths: Sequence[int]
    dtype: Any = jnp.bfloat16

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kind = {"dtype": self.dtype}
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if stage == 0:
                x = nn.LayerNorm(**kind)(nn.Conv(width, (4, 4), 4, **kind)(x))
            else:
                x = nn.Conv(width, (2, 2), 2, **kind)(nn.LayerNorm(**kind)(x))
            for _ in range(depth):
                y = nn.LayerNorm(**kind)(
                    nn.Conv(width, (7, 7), feature_group_count=width, **kind)(x)
                )
                x = x + nn.Dense(width, **kind)(nn.gelu(nn.Dense(4 * width, **kind)(y)))
        return nn.Dense(CLASSES, **kind)(nn.LayerNorm(**kind)(x.mean((1, 2))))


def training_step(model: ConvNeXt) -> Callable:
    def step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        def loss_of(parameters: Any) -> jax.Array:
            logits = model.apply(parameters, images).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        parameters, momentum = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters)
        updates, momentum = OPTIMIZER.update(gradients, momentum)
        return (optax.apply_updates(parameters, updates), momentum), loss

    return step


def initial_state(model: ConvNeXt, images: jax.Array, rng: np.random.Generator) -> Any:
    """Made on the host, which spares a compilation."""

    def drawn(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if leaf.ndim == 1:
            return np.full(leaf.shape, path[-1].key == "scale", np.float32)
        return rng.standard_normal(leaf.shape, np.float32) / float(np.prod(leaf.shape[:-1])) ** 0.5

    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images))
    momentum = jax.eval_shape(OPTIMIZER.init, shapes)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), momentum)
    return jax.device_put((jax.tree.map_with_path(drawn, shapes), zeros))


def worst_difference(ours: Any, theirs: Any) -> float:
    """Of the loss and of each gradient, which is what the momentum is after one step."""
    ours, theirs = (jax.device_get([loss, state[1]]) for state, loss in (ours, theirs))
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), ours, theirs)
    return float(np.max(jax.tree.leaves(errors)))


def seconds_a_step(step: Callable, state: Any, batch: Sequence[jax.Array], steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        state, _ = step(state, *batch)
    jax.block_until_ready(state)
    return (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--depths", type=int, nargs=4, default=(1, 1, 3, 1))
    parser.add_argument("--steps", type=int, default=10, help="in each timed round")
    parser.add_argument("--cache-dir", help="a store to keep; by default an empty one")
    parser.add_argument("--small", action="store_true", help="a tiny float32 model, for a CPU")
    options = parser.parse_args()

    model, count, side = ConvNeXt((96, 192, 384, 768), tuple(options.depths)), options.batch, 224
    if options.small:
        model, count, side = ConvNeXt((8, 16), (1, 1), jnp.float32), 2, 32
    rng = np.random.default_rng(0)
    images = rng.standard_normal((count, side, side, 3), np.float32).astype(model.dtype)
    batch = jax.device_put((images, rng.integers(CLASSES, size=count, dtype=np.int32)))
    state, step = initial_state(model, batch[0], rng), training_step(model)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, batch {count}", flush=True)

    compiled, results = {}, {}
    with tempfile.TemporaryDirectory() as empty:
        ours = convtune.jax.tuned(step, cache_dir=options.cache_dir or empty)
        for name, function in {"XLA": step, "convtune": ours}.items():
            started = time.perf_counter()
            lowered = jax.jit(function).lower(state, *batch)
            compiled[name], text = lowered.compile(), lowered.as_text()
            results[name] = jax.block_until_ready(compiled[name](state, *batch))
            ready = time.perf_counter() - started
            seconds = seconds_a_step(compiled[name], state, batch, options.steps)
            print(
                f"{name}: ready in {ready:.0f} s, with "
                f"{text.count('@convtune(')} convolutions rerouted and "
                f"{text.count('stablehlo.convolution')} left to XLA; "
                f"{seconds * 1e3:.2f} ms a step",
                flush=True,
            )

    error = worst_difference(results["convtune"], results["XLA"])
    rounds = [
        [seconds_a_step(each, state, batch, options.steps) for each in compiled.values()]
        for _ in range(ROUNDS)
    ]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"XLA {theirs * 1e3:.2f} ms, convtune {ours * 1e3:.2f} ms: {theirs / ours:.2f}x")
    print(f"largest relative difference in the loss or a gradient: {error:.2g}")
    if not error <= TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
