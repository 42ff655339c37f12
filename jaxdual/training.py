"""The gradient training loop: any equinox model, any optax optimiser, one compiled program."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray, PyTree
lazy import optax
lazy from tqdm.auto import tqdm

from . import loops
from .arguments import as_count
from .arrays import AnyArray, real_dtype
from .tracing import inlining
from .tracing.tracers import is_eager


class History(eqx.Module):
    """Losses by epoch, shape `(epochs,)`. Entries from `epochs_run` on are NaN.

    Attributes:
        training: the mean loss of the epoch's batches.
        validation: the validation loss after the epoch, or NaN if there is no validation.
        epochs_run: fewer than were allowed if training stopped early.
        best_epoch: how many epochs lie behind the model that was kept; 0 is the starting model.
    """

    training: Float[Array, " epochs"]
    validation: Float[Array, " epochs"]
    epochs_run: Int[Array, ""]
    best_epoch: Int[Array, ""]


class Training(eqx.Module):
    """The model that was kept, its `loss`, the `history`, and `ok`, which is false if training ran into NaN."""

    model: PyTree
    loss: Array
    history: History
    ok: Array


def train(
    model: PyTree,
    loss: Callable[[PyTree, PyTree], Array],
    optimiser: optax.GradientTransformation,
    data: PyTree = None,
    *,
    epochs: int,
    steps: int | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    validation: PyTree = None,
    patience: int | None = None,
    progress: bool | str = False,
) -> Training:
    """Minimise `loss(model, batch)` over the model's floating-point arrays.

    The model that is kept has the lowest validation loss of any epoch, the start included. Without validation it has
    the lowest loss if every step sees the same batch, and is otherwise the last finite one. Functions and the
    optimiser key the compilation by identity: reuse them, and bind arrays with `jax.tree_util.Partial`. It works
    under `jit` and `vmap`.

    Args:
        optimiser: any optax optimiser. Those with a line search are handed the value, the gradient and the function.
        data: a pytree of arrays, a function from a key to a fresh batch, or `None`, which is passed on as the batch.
        epochs: the most epochs to run. Each gives one entry of the history.
        steps: updates in an epoch. With `batch_size` the default is one pass over the data, and otherwise 1.
        batch_size: cut `data` along its first axis into shuffled batches. Without it each step sees all of `data`.
        key: needed for `batch_size` and for fresh batches.
        validation: a batch for `loss`, or a function from the model to a number.
        patience: stop after this many epochs without a better model.
        progress: show a bar, with this label if it is a string. A traced call shows none.

    Example:
        >>> import optax
        >>> from jaxdual.training import train
        >>> result = train(jnp.zeros(()), lambda w, _: (w - 3) ** 2, optax.sgd(0.25), epochs=30)
        >>> round(float(result.model), 6)
        3.0
    """
    epochs = as_count(epochs, "epochs")
    if batch_size is not None:
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
        if callable(data) or len(sizes) != 1 or sizes & {(), (0,)}:
            raise ValueError("`batch_size` needs `data` to be arrays with one common, non-empty first axis.")
        (size,) = sizes.pop()
        batch_size = min(as_count(batch_size, "batch_size"), size)
        steps = size // batch_size if steps is None else steps
        batch_size = None if batch_size == size else batch_size
    if key is None and (batch_size is not None or callable(data)):
        raise ValueError("Shuffled or fresh batches need a `key`.")
    steps = 1 if steps is None else as_count(steps, "steps")
    wait = np.int32(epochs if patience is None else as_count(patience, "patience"))
    setup = _Setup(loss, optimiser, data, validation, key, wait, epochs, steps, batch_size)
    if not progress or not is_eager():
        return _train(setup, model)
    setup = jax.tree.map(lambda leaf: jax.device_put(leaf) if eqx.is_array(leaf) else leaf, setup)
    state = _start(setup, model)
    with tqdm(total=epochs, desc=progress if isinstance(progress, str) else "training", leave=False) as bar:
        while bar.n < epochs and not state.done:
            state = _advance(setup, model, state, np.asarray(bar.n + -(-epochs // 100), np.int32))
            bar.set_postfix(loss=float(state.best_loss), refresh=False)
            bar.update(int(state.history.epochs_run) - bar.n)
    return _result(model, state)


class _Setup(NamedTuple):
    loss: Callable[[PyTree, PyTree], Array]
    optimiser: optax.GradientTransformation
    data: PyTree
    validation: PyTree
    key: PRNGKeyArray | None
    patience: np.int32
    epochs: int
    steps: int
    batch_size: int | None

    def score(self, model: PyTree) -> Array | None:
        """What models are ranked by, or `None` if there is only the noisy loss of the batches."""
        if self.validation is not None:
            value = self.validation(model) if callable(self.validation) else self.loss(model, self.validation)
        elif self.batch_size is None and not callable(self.data):
            value = self.loss(model, self.data)
        else:
            return None
        return jnp.asarray(value, real_dtype())

    def batches(self, epoch: Array) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        """One ticket for each step of the epoch, and the function from a ticket to its batch."""
        if self.key is None or (self.batch_size is None and not callable(self.data)):
            return None, lambda _: self.data
        key = jax.random.fold_in(self.key, epoch)
        if self.batch_size is None:
            return jax.random.split(key, self.steps), self.data
        order = jax.random.permutation(key, len(jax.tree.leaves(self.data)[0]))
        tickets = jnp.resize(order, (self.steps, self.batch_size))
        return tickets, lambda rows: jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], self.data)


class _State(NamedTuple):
    weights: PyTree
    optimiser: optax.OptState
    best: PyTree
    best_loss: Array
    history: History
    ok: Array
    done: Array


@inlining.filter_jit
@inlining.kept_whole
def _start(setup: _Setup, model: PyTree) -> _State:
    weights = eqx.filter(model, eqx.is_inexact_array)
    score = setup.score(model)
    score = jnp.asarray(jnp.inf, real_dtype()) if score is None else jnp.where(jnp.isnan(score), jnp.inf, score)
    blank, zero = jnp.full(setup.epochs, jnp.nan, real_dtype()), jnp.int32(0)
    history = History(blank, blank, zero, zero)
    return _State(weights, setup.optimiser.init(weights), weights, score, history, jnp.bool(True), jnp.bool(False))


@inlining.filter_jit
@inlining.kept_whole
def _advance(setup: _Setup, model: PyTree, state: _State, until: Int[AnyArray, ""] | int) -> _State:
    """Run epochs until so many have been run in all, or training is done."""
    rest = eqx.filter(model, eqx.is_inexact_array, inverse=True)
    update = optax.with_extra_args_support(setup.optimiser).update

    def epoch(state: _State) -> _State:
        number = state.history.epochs_run
        tickets, fetch = setup.batches(number)

        def step(carry: PyTree, ticket: PyTree) -> tuple[PyTree, Array]:
            (weights, memory), batch = carry, fetch(ticket)
            objective = lambda weights: setup.loss(eqx.combine(weights, rest), batch)
            value, grad = jax.value_and_grad(objective)(weights)
            with jax.numpy_dtype_promotion("standard"):  # Optax mixes its whole-numbered counters with floats.
                change, memory = update(grad, memory, weights, value=value, grad=grad, value_fn=objective)
            return (optax.apply_updates(weights, change), memory), value

        (weights, memory), values = loops.scan(step, (state.weights, state.optimiser), tickets, setup.steps)
        mean, score = jnp.mean(values).astype(real_dtype()), setup.score(eqx.combine(weights, rest))
        is_ranked, score = score is not None, mean if score is None else score
        ok = jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((weights, mean, score))]))
        better = ok & (score < state.best_loss) if is_ranked else ok  # Without a ranking the latest is kept.
        best, best_loss, best_epoch = jax.tree.map(
            lambda new, old: jnp.where(better, new, old),
            (weights, score, number + 1),
            (state.best, state.best_loss, state.history.best_epoch),
        )
        checked = state.history.validation.at[number].set(jnp.nan if setup.validation is None else score)
        history = History(state.history.training.at[number].set(mean), checked, number + 1, best_epoch)
        is_out_of_patience = number + 1 - best_epoch >= setup.patience
        return _State(weights, memory, best, best_loss, history, ok, done=~ok | is_out_of_patience)

    last = jnp.minimum(until, setup.epochs)
    return loops.while_loop(lambda state: ~state.done & (state.history.epochs_run < last), epoch, state)


@inlining.filter_jit
@inlining.kept_whole
def _train(setup: _Setup, model: PyTree) -> Training:
    return _result(model, _advance(setup, model, _start(setup, model), setup.epochs))


def _result(model: PyTree, state: _State) -> Training:
    return Training(eqx.combine(state.best, model), state.best_loss, state.history, state.ok)
