"""Find a peer's best setting and workload by short trials, then time that one."""

import itertools
import time
from collections.abc import Iterator, Sequence

from exact.timing import Timing, repeated
from exact.workload import Workload
from peers import settings_of
from peers.interface import Grid, Scheme, Setting
from reporting import one_line

TRIAL_SECONDS = 0.1
TIMED_SECONDS = 0.7
NOTABLE_SET_UP_SECONDS = 10.0
# One batch of more firings would take longer than all else together.
BATCH_FIRINGS = 15e6


class Runner:
    """One setting of a peer, set up and warm."""

    def __init__(self, setting: Setting, scheme: Scheme, grid: Grid) -> None:
        start = time.perf_counter()
        self.setting = setting
        self.simulate = setting.build(scheme)
        self.seeds = itertools.count(1)
        self.simulate(grid._replace(end=grid.end / 1000), setting.batch, next(self.seeds))
        self.set_up_seconds = time.perf_counter() - start

    def measure(self, workload: Workload, runs: int) -> Timing:
        start = time.perf_counter()
        outcome = self.simulate(workload.grid, runs, next(self.seeds))
        seconds = time.perf_counter() - start
        # A counter species would slow the peer. If it simulates the same process, which the
        # deviation checks, then it fires as often on average as mesokin.
        firings = runs * workload.firings if outcome.firings is None else outcome.firings
        label = f"{self.setting.label}; {workload.label}"
        return Timing(label, runs, firings, seconds, workload.deviation(outcome.final))

    def runs_for(self, seconds: float, earlier: Timing) -> int:
        batches = seconds / earlier.seconds * earlier.runs / self.setting.batch
        return self.setting.batch * max(1, round(batches))

    def trial(self, workload: Workload) -> Timing:
        timing = self.measure(workload, self.setting.batch)
        while timing.seconds < TRIAL_SECONDS:
            timing = self.measure(workload, self.runs_for(2 * TRIAL_SECONDS, timing))
        return timing._replace(trial=True)

    def trials(self, workloads: Sequence[Workload]) -> Iterator[tuple[Timing, Workload]]:
        for workload in workloads:
            if affordable(self.setting, workload):
                yield self.trial(workload), workload


def affordable(setting: Setting, workload: Workload) -> bool:
    return setting.batch == 1 or setting.batch * workload.firings <= BATCH_FIRINGS


def time_peer(name: str, scheme: Scheme, workloads: Sequence[Workload]) -> Iterator[Timing | str]:
    """Each timing as it is taken, and notes on settings that were slow to start or gave none."""
    tried = []
    for setting in settings_of(name):
        if not affordable(setting, workloads[0]):
            yield f"not tried, as one batch takes too long: {setting.label}"
            continue
        try:
            runner = Runner(setting, scheme, workloads[0].grid)
            if runner.set_up_seconds > NOTABLE_SET_UP_SECONDS:
                yield f"set up in {runner.set_up_seconds:.0f} s: {setting.label}"
            for trial, workload in runner.trials(workloads):
                tried.append((trial, workload, runner))
                yield trial
        except Exception as error:
            yield f"{setting.label} failed with {one_line(error)}"
    if tried:
        yield from _time_in_full(*max(tried, key=lambda each: each[0].rate))


def _time_in_full(trial: Timing, workload: Workload, runner: Runner) -> Iterator[Timing]:
    runs = runner.runs_for(TIMED_SECONDS, trial)
    if trial.seconds < TIMED_SECONDS:
        yield from repeated(lambda: runner.measure(workload, runs))
    else:
        yield trial._replace(trial=False)
        yield from repeated(lambda: runner.measure(workload, runs), 1, trial.seconds)
