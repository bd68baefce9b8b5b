"""Runs workloads in rounds. Whatever is compared takes turns, so that drift hits it alike."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from shunter.backends.cpu import CpuBackend
from shunter.backends.cpu.program import CpuProgram
from shunter.backends.cpu.weights import Formats
from shunter.bench.limits import Demands, Machine
from shunter.bench.targets import EngineTarget
from shunter.bench.workloads import WORKLOADS, Target
from shunter.runtime import Runtime


@dataclass(frozen=True, slots=True)
class Result:
    workload: str
    tokens_per_second: float
    beside: Mapping[str, tuple[float, float]]
    """For each peer or limit: its tokens per second, and the median ratio of ours to it."""
    profile: Mapping[str, float] = field(default_factory=dict)
    """The share of the native time in each kind of operation."""


def race(targets: Mapping[str, Target], workloads: Sequence[str], rounds: int) -> Iterator[Result]:
    """The first target against each of the others."""
    ours, *peers = targets
    for target in targets.values():
        _warm_up(target)
    for workload in workloads:
        seeds = [random.random() for _ in range(rounds)]
        speeds = [
            {name: WORKLOADS[workload](target, seed) for name, target in targets.items()}
            for seed in seeds
        ]
        yield _result(workload, speeds, ours, peers)


def measure(
    runtime: Runtime, workloads: Sequence[str], rounds: int, profile: bool
) -> Iterator[Result]:
    """A model in this process against the processor's limits."""
    target = EngineTarget(runtime.engine)
    limits = _limits(runtime)
    program = runtime.program if profile and isinstance(runtime.program, CpuProgram) else None
    _warm_up(target)
    for workload in workloads:
        if program:
            program.start_profile()
        bounds = limits.get(workload, {})
        speeds = [
            {"ours": WORKLOADS[workload](target, random.random())}
            | {name: limit() for name, limit in bounds.items()}
            for _ in range(rounds)
        ]
        yield _result(workload, speeds, "ours", list(bounds), program.profile() if program else {})


def _limits(runtime: Runtime) -> dict[str, dict[str, Callable[[], float]]]:
    if not isinstance(runtime.backend, CpuBackend):
        return {}
    plan = runtime.model.plan
    machine = Machine(runtime.backend)
    demands = Demands(plan, Formats(plan, runtime.settings.quantization))

    def memory() -> float:
        return machine.bytes_per_second() / demands.bytes_per_decoded_token

    def arithmetic() -> float:
        rate = machine.multiply_adds_per_second(demands.quantised)
        return rate / demands.multiply_adds_per_prompt_token

    return {
        "prefill": {"int8 limit" if demands.quantised else "fp32 limit": arithmetic},
        "decode": {"memory limit": memory},
    }


def _warm_up(target: Target) -> None:
    target.complete(random.Random(), 16, 8)


def _result(
    workload: str,
    speeds: list[dict[str, float]],
    ours: str,
    others: list[str],
    seconds: Mapping[str, float] | None = None,
) -> Result:
    beside = {
        name: (median(s[name] for s in speeds), median(s[ours] / s[name] for s in speeds))
        for name in others
    }
    shares = (
        {name: spent / sum(seconds.values()) for name, spent in seconds.items()} if seconds else {}
    )
    return Result(workload, median(s[ours] for s in speeds), beside, shares)
