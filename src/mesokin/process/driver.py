"""The one driver of long work: in Python with a progress bar, or as one traced computation.

Write the work once, as a function that takes a `Driver` and leaves its loops to it. `Visible` runs
those in Python, on all cores, and stops cleanly at Ctrl-C; the steps that it is given should be
compiled. `Traced` makes `lax` loops of them, which transforms can see into. The numbers are the
same.
"""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import ArrayLike, Bool, Float, Int

from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.tracing import in_any_member, is_staged, is_traced
from mesokin.process.devices import available_threads
from mesokin.process.status import Status, raise_if_concrete

T = TypeVar("T")

# Compiled code cannot be interrupted, so it is given work in slices of about this many seconds.
_SLICE_SECONDS = 0.1
# A slice that was too quick to time says little about the next.
_MOST_GROWTH = 8.0
# Work that ignores its budget is always quick, which must not make the budget overflow.
_LARGEST_BUDGET = 2.0**40
# Hosts have their own clocks but must agree on the budget, so they take this one.
_BUDGET_OF_HOSTS = 2**14
# A traced loop needs no slices, except that a step may check between them whether to give up.
_TRACED_BUDGET = 100_000
# Results wait in memory for their turn, so each thread gets only so many members at a time.
_MEMBERS_AHEAD = 64
# Work gets a bar after the first of these, and counts as long if it will take the second.
_QUIET_SECONDS, _LONG_SECONDS = 2.0, 30.0
_BAR_WITH_TOTAL = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
# The bytes to which an array must be aligned for JAX to adopt it on a CPU without a copy.
_ALIGNMENT = 64


class SliceReport(NamedTuple):
    """How resumable work stands after a slice. With one state on each device, these are arrays.

    Attributes:
        going: Whether there is more to do.
        done: The work since the start, in the units of the bar.
    """

    going: Bool[ArrayLike, "*devices"]
    done: Float[ArrayLike, "*devices"] = 0.0
    status: Int[ArrayLike, "*devices"] = Status.OK


Resumable = Callable[[T, Any], tuple[T, SliceReport]]


class Traced:
    """The driver inside `jit`, `vmap` and `grad`, and of work too short to need a bar."""

    def count(self, amount: Any = 1, note: str = "") -> None:
        """Note that some more of the work is done."""

    def run_to_end(self, advance: Resumable[T], state: T, first_budget: int = 1) -> T:
        """Repeat `advance(state, budget)`, which takes about `budget` steps, while it is going.

        The outcome must not depend on the budgets, and a finished state must stay as it is.
        """

        def again(loop: tuple[T, Any]) -> tuple[T, Any]:
            state, report = advance(loop[0], jnp.array(_TRACED_BUDGET))
            return state, in_any_member(jnp.logical_and(report.going, report.status == Status.OK))

        return lax.while_loop(lambda loop: loop[1], again, (state, jnp.array(True)))[0]

    def scan(self, step: Callable[[T, Any], tuple[T, Any]], carry: T, items: Any) -> tuple[T, Any]:
        """`lax.scan`."""
        return lax.scan(step, carry, items)

    def map(self, work: Callable[[Any], T], members: int) -> T:
        """`work(i)` for each of the independent members, stacked along a first axis."""
        return lax.map(work, jnp.arange(members))

    def fold(
        self,
        work: Callable[[Any], T],
        merge: Callable[[T, T], T],
        members: Int[ArrayLike, ""],
        start: T | None = None,
        going: Callable[[T], Any] | None = None,
    ) -> T:
        """`work(i)` for each of the independent members, merged in their order.

        Reverse mode needs a plain number of members, and no `going`.

        Args:
            start: What to merge the first into. Leave it out if merging into zeros changes nothing.
            going: Whether to go on, given the total so far.
        """
        first: Any = start
        if start is None:
            first = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, jnp.zeros((), int)))

        # Recomputing a member for its gradient keeps memory from growing with their number.
        @jax.checkpoint
        def add(i: Any, total: Any) -> Any:
            return merge(total, work(jnp.asarray(i, int)))

        if going is None:
            return lax.fori_loop(0, members, add, first)
        return lax.while_loop(
            lambda loop: (loop[0] < members) & going(loop[1]),
            lambda loop: (loop[0] + 1, add(*loop)),
            (jnp.zeros((), int), first),
        )[1]


class _CancelledError(Exception):
    """Another member failed, or the user interrupted."""


class Visible:
    """The driver of concrete values, with the methods of `Traced`. Use it in a `with` block.

    What it stacks are NumPy arrays, and a failure raises.

    Args:
        task: What the bar says, such as "simulating".
        total: What `count` and the slices' `done` will add up to, if that is known.
        if_long: Called once if the work looks long. It may raise.
        threads: The members to do at once, by default one for each core.
    """

    def __init__(
        self,
        task: str,
        total: float | None = None,
        *,
        if_long: Callable[[], None] | None = None,
        threads: int | None = None,
    ) -> None:
        self._task, self.total, self._if_long, self._threads = task, total, if_long, threads
        self._done, self._started, self._bar = 0.0, None, None
        self._lock, self._compiled = threading.Lock(), threading.Event()
        self._failures: list[BaseException] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def count(self, amount: Any = 1, note: str = "") -> None:
        """Also where a member stops once another has failed, or the user has interrupted."""
        self._compiled.set()
        if self._failures:
            raise _CancelledError
        with self._lock:
            self._done += float(amount)
            # The clock starts after the first step, so that it does not time the compiler.
            self._started = self._started or time.perf_counter()
            if (elapsed := time.perf_counter() - self._started) < _QUIET_SECONDS:
                return
            if self._if_long and elapsed * (self.total or 0) > _LONG_SECONDS * self._done:
                check, self._if_long = self._if_long, None
                check()
            self._show(min(self._done, self.total or np.inf), note)

    def _show(self, done: float, note: str) -> None:
        if self._bar is None:
            layout = _BAR_WITH_TOTAL if self.total else "{desc}: {n:.0f} [{elapsed}{postfix}]"
            self._bar = _progress_bar(self._task, initial=done, bar_format=layout, delay=0)
        self._bar.total = self.total
        if note:
            self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def run_to_end(self, advance: Resumable[T], state: T, first_budget: int = 1) -> T:
        budget, counted = float(first_budget), 0.0
        while True:
            started = time.perf_counter()
            state, report = advance(state, np.int64(budget))
            going, done, status = (np.asarray(x) for x in report)
            seconds = time.perf_counter() - started
            raise_if_concrete(status.max(), ())
            self.count(done.sum() - counted)
            if not going.any():
                return state
            counted = done.sum()
            fitting = budget * min(_MOST_GROWTH, _SLICE_SECONDS / seconds)
            budget = np.clip(fitting, 1, _LARGEST_BUDGET)
            if jax.process_count() > 1:
                budget = _BUDGET_OF_HOSTS

    def scan(self, step: Callable[[T, Any], tuple[T, Any]], carry: T, items: Any) -> tuple[T, Any]:
        columns, definition = jax.tree.flatten(jax.device_get(items))
        rows = []
        for item in zip(*columns, strict=True):
            carry, row = jax.block_until_ready(step(carry, jax.tree.unflatten(definition, item)))
            rows.append(jax.device_get(row))
            self.count(0)
        return carry, jax.tree.map(lambda *column: np.stack(column), *rows)

    def map(self, work: Callable[[Any], T], members: int) -> T:
        stacked: Any = None

        def store(i: np.int64) -> None:
            nonlocal stacked
            found = jax.tree.map(np.asarray, work(i))
            with self._lock:
                if stacked is None:
                    stacked = jax.tree.map(lambda x: _aligned_stack(members, x), found)
            for whole, own in zip(jax.tree.leaves(stacked), jax.tree.leaves(found), strict=True):
                whole[i] = own

        self.fold(store, lambda *_: None, members)
        return stacked

    def fold(
        self,
        work: Callable[[Any], T],
        merge: Callable[[T, T], T],
        members: Int[ArrayLike, ""],
        start: T | None = None,
        going: Callable[[T], Any] | None = None,
    ) -> T:
        total: Any = start
        if going and start is not None and not going(start):
            return start
        numbers = range(np.asarray(members).item())
        results = self.each(lambda i: jax.block_until_ready(work(np.int64(i))), numbers)
        with contextlib.closing(results):
            for found in results:
                total = found if total is None else merge(total, found)
                if going and not going(total):
                    break
        return total

    def each(self, work: Callable[[Any], T], members: Sequence[Any]) -> Generator[T, None, None]:
        """`work(member)` for any Python objects, on threads, in the order of the members."""
        threads = min(self._threads or available_threads(), len(members))
        if threads <= 1:
            yield from map(work, members)
            return

        def guarded(i: int) -> T:
            try:
                if i:
                    self._compiled.wait()  # or every thread would compile the same code
                    self.count(0)
                return work(members[i])
            except BaseException as error:
                self._failures.append(error)
                raise
            finally:
                self._compiled.set()

        everyone, ahead = range(len(members)), _MEMBERS_AHEAD * threads
        pool = ThreadPoolExecutor(threads)
        try:
            for first in everyone[::ahead]:
                yield from pool.map(guarded, everyone[first : first + ahead])
        except _CancelledError:
            raise self._failures[0] from None
        except BaseException as error:
            self._failures.append(error)  # so that the members under way stop at their next count
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            self._failures.clear()


Driver = Traced | Visible


def at_once(work: Callable[[Any], T], members: Sequence[Any]) -> list[T]:
    """A few brief members, each on a thread. What they run should be compiled already."""
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(work, members))


def is_plain(*trees: object) -> bool:
    """Whether these are ordinary values, outside every transform, which `Visible` can drive."""
    return not is_traced(trees) and not is_staged()


def drive(work: Callable[..., T], *args: Any, task: str, total: float | None = None) -> T:
    """`work(driver, *args)`, visibly if the arguments are plain and otherwise traced."""
    if not is_plain(args):
        return drive_traced(work, *args)
    with Visible(task, total) as driver:
        return work(driver, *args)


@filter_jit
def drive_traced(work: Callable[..., T], *args: Any) -> T:
    """`work(Traced(), *args)` as one compiled computation. What is not an array is static."""
    return work(Traced(), *args)


def _progress_bar(task: str, **options: Any) -> Any:
    """A tqdm bar that appears only when the work is long, and goes away when it is done."""
    # In a notebook without ipywidgets the import warns, and then gives a bar of text that works.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm

    usual = {"delay": _QUIET_SECONDS, "leave": False, "mininterval": 0.5}
    return tqdm(desc=task, **(usual | options))


def _aligned_stack(members: int, like: np.ndarray) -> np.ndarray:
    spare = np.empty(members * like.nbytes + _ALIGNMENT, np.uint8)
    aligned = spare[-spare.ctypes.data % _ALIGNMENT :][: members * like.nbytes]
    return aligned.view(like.dtype).reshape(members, *like.shape)
