"""Runs workloads in rounds. Whatever is compared takes turns, so that drift hits it alike."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import truediv
from statistics import median
from typing import TypeVar

from shunter.backends.cpu import CpuBackend
from shunter.backends.cpu.formats import Formats
from shunter.backends.cpu.program import CpuProgram
from shunter.bench.limits import Demands, Machine
from shunter.bench.targets import EngineTarget
from shunter.bench.workloads import WORKLOADS, Target
from shunter.runtime import Runtime

_T = TypeVar("_T")
_Sides = dict[str, Callable[[int], float]]


@dataclass(frozen=True, slots=True)
class Result:
    workload: str
    tokens_per_second: float
    beside: Mapping[str, tuple[float, float]]
    """For each peer or limit: its tokens per second, and the median ratio of ours to it."""
    profile: Mapping[str, float] = field(default_factory=dict)
    """The share of the native time in each kind of operation."""


def take_turns(sides: Mapping[str, Callable[[int], _T]], rounds: int) -> dict[str, list[_T]]:
    """Each side's result in each round. A side is told the round's number."""
    results = [{name: side(number) for name, side in sides.items()} for number in range(rounds)]
    return {name: [each[name] for each in results] for name in sides}


def race(targets: Mapping[str, Target], workloads: Sequence[str], rounds: int) -> Iterator[Result]:
    """The first target against each of the others."""
    for target in targets.values():
        target.complete(random.Random(), 16, 8)  # To warm it up.
    for workload in workloads:
        yield _compare(workload, targets, {}, rounds)


def measure(
    runtime: Runtime, workloads: Sequence[str], rounds: int, profile: bool
) -> Iterator[Result]:
    """A model in this process against the processor's limits."""
    target = EngineTarget(runtime.engine)
    limits = _limits(runtime)
    program = runtime.program if profile and isinstance(runtime.program, CpuProgram) else None
    target.complete(random.Random(), 16, 8)
    for workload in workloads:
        if program:
            program.start_profile()
        result = _compare(workload, {"ours": target}, limits.get(workload, {}), rounds)
        seconds = program.profile() if program else {}
        yield replace(result, profile={op: s / sum(seconds.values()) for op, s in seconds.items()})


def _compare(workload: str, targets: Mapping[str, Target], limits: _Sides, rounds: int) -> Result:
    seeds = [random.random() for _ in range(rounds)]

    def run(target: Target, number: int) -> float:
        return WORKLOADS[workload](target, seeds[number])

    sides: _Sides = {name: partial(run, target) for name, target in targets.items()}
    (_, ours), *others = take_turns(sides | limits, rounds).items()
    beside = {name: (median(each), median(map(truediv, ours, each))) for name, each in others}
    return Result(workload, median(ours), beside)


def _limits(runtime: Runtime) -> dict[str, _Sides]:
    if not isinstance(runtime.backend, CpuBackend):
        return {}
    plan = runtime.model.plan
    machine = Machine(runtime.backend)
    demands = Demands(plan, Formats(plan, runtime.settings.quantization))

    def memory(_: int) -> float:
        return machine.bytes_per_second() / demands.bytes_per_decoded_token

    def arithmetic(_: int) -> float:
        rate = machine.multiply_adds_per_second(demands.quantised)
        return rate / demands.multiply_adds_per_prompt_token

    return {
        "prefill": {"int8 limit" if demands.quantised else "fp32 limit": arithmetic},
        "decode": {"memory limit": memory},
    }
