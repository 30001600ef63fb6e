"""The kinds of workload that a plan or the command line can name."""

from leyden.lab.workloads.base import Workload
from leyden.lab.workloads.capacity import Capacity
from leyden.lab.workloads.fidelity import Fidelity
from leyden.lab.workloads.replay import Replay
from leyden.lab.workloads.synthetic import Depth, Rate, Sweep
from leyden.lab.workloads.tau2 import Tau2
from leyden.lab.workloads.trace import Trace

__all__ = ["KINDS", "Workload"]

KINDS: dict[str, type[Workload]] = {
    shape.kind: shape for shape in (Depth, Sweep, Rate, Capacity, Replay, Trace, Fidelity, Tau2)
}
