"""Runs a case. Targets run in rotating order, so that noise affects all of them equally."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median, quantiles

from .cases import BASELINE, RPOOL


@dataclass
class Measurement:
    """Seconds per request: the median of the rounds, and half their interquartile range."""

    time: float
    spread: float
    p99: float | None = None
    memory: int | None = None
    cpu_time: float | None = None


def _read_busy_seconds():
    """The CPU time of the whole machine: client, pooler and server."""
    user, nice, system, _, _, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")


def _summarize_samples(samples, memory):
    times = [sample.seconds / sample.requests for sample in samples]
    low, _, high = quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    p99 = median(sample.p99 for sample in samples) if samples[0].p99 else None
    cpu_time = sum(each.cpu_seconds for each in samples) / sum(each.requests for each in samples)
    return Measurement(median(times), (high - low) / 2, p99, memory, cpu_time)


def _run_timing_cpu(target, seconds):
    before = _read_busy_seconds()
    sample = target.run(seconds)
    sample.cpu_seconds = _read_busy_seconds() - before
    return sample


def _run_checking_writes(environment, case, name, target, seconds):
    if not case.workload.writes:
        return _run_timing_cpu(target, seconds)
    environment.cluster.run_sql("truncate history")
    sample = _run_timing_cpu(target, seconds)
    written = environment.cluster.fetch_scalar("select count(*) from history")
    if written != sample.requests * case.workload.writes:
        raise AssertionError(f"{name} wrote {written} rows in {sample.requests} requests")
    return sample


def measure_case(environment, case, quick=False):
    """Return {target name: Measurement as a dict}. Raise AssertionError on a wrong result."""
    rounds, seconds = (1, 0.01) if quick else (case.rounds, case.seconds)
    expected = environment.get_expected_results(case.workload)
    with ExitStack() as stack:
        running = [
            (name, stack.enter_context(start(environment))) for name, start in case.targets.items()
        ]
        for _, target in running:
            target.run(seconds if quick else seconds * 2)
        samples = {name: [] for name, _ in running}
        for _ in range(rounds):
            for name, target in running:
                samples[name].append(_run_checking_writes(environment, case, name, target, seconds))
            running.append(running.pop(0))
        measurements = {}
        for name, target in running:
            # Read the peak before `fetch_result_text`, which allocates too.
            memory = target.get_peak_memory() if case.memory else None
            if (result_text := target.fetch_result_text()) != expected.result_text:
                raise AssertionError(
                    f"{name} returned {result_text[:200]!r},"
                    f" expected {expected.result_text[:200]!r}"
                )
            measurements[name] = asdict(_summarize_samples(samples[name], memory))
    return {name: measurements[name] for name in case.targets}


class Result:
    """A case's measurements, compared with its goals."""

    def __init__(self, case, measurements):
        self.case = case
        self.measurements = {name: Measurement(**each) for name, each in measurements.items()}
        self.rpool = self.measurements[RPOOL]
        self.baseline = self.measurements.get(BASELINE)
        self.peers = {k: v for k, v in self.measurements.items() if k not in (RPOOL, BASELINE)}
        self.best_name, self.best = min(self.peers.items(), key=lambda peer: peer[1].time)
        self.ratio = self.best.time / self.rpool.time

    def list_missed_goals(self):
        """Yield a description of each missed goal."""
        case, rpool, peers = self.case, self.rpool, self.peers.values()
        noise = case.tolerance_seconds or rpool.spread + self.best.spread
        if case.goal and self.ratio < case.goal:
            yield f"under {case.goal:g}x"
        if not case.goal and rpool.time > self.best.time + noise:
            yield "slower"
        for name, goal in case.peer_goals.items():
            if self.peers[name].time / rpool.time < goal:
                yield f"under {goal:g}x {name}"
        if case.name.startswith("keeper") and rpool.p99 > min(peer.p99 for peer in peers):
            yield "higher p99"
        if rpool.memory and rpool.memory > min(peer.memory for peer in peers):
            yield "more memory"
