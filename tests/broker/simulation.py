"""The real policy on a made-up clock. A stopped job takes the whole grace period to leave."""

import bisect
import math

from msgspec.structs import replace

from gpurail.broker.model import WHOLE, Lane, Lease, State
from gpurail.broker.policy import decide


class Simulation:
    def __init__(self, gpus, rules, *, checkpoints=False):
        self.rules, self.now, self._checkpoints = rules, 0.0, checkpoints
        self.runs = []  # each as its job, its start, its end, and whether its work was kept
        self.capacity = {str(n): WHOLE for n in range(gpus)}
        self.lanes, self.leases, self.jobs = {}, {}, []
        self.holders, self.last_start, self.wake = (), {}, None
        self.stops, self.decision = [], None

    def submit(self, shape, seconds=math.inf, count=1, share=WHOLE):
        for _ in range(count):
            self.jobs.append((replace(shape, kind=str(share)), seconds))
            self._queue(len(self.jobs) - 1)
        return len(self.jobs) - 1

    def state(self):
        lanes = [
            Lane(shape, jobs, dict.fromkeys(self.capacity, int(shape.kind)))
            for shape, jobs in self.lanes.items()
            if jobs
        ]
        facts = {"holders": self.holders, "last_start": self.last_start}
        leases = list(self.leases.values())
        return State(rules=self.rules, capacity=self.capacity, lanes=lanes, leases=leases, **facts)

    def step(self):
        """One pass. Tells whether it changed anything."""
        self.decision = decision = decide(self.state(), self.now, lambda _, gpus, n: gpus[:n])
        self.holders, self.wake = tuple(decision.holders), decision.wake
        for start in decision.starts:
            shape = self.jobs[start.job][0]
            self.lanes[shape].remove(start.job)
            self.last_start[shape.user] = self.now
            where = {"gpus": start.gpus, "share": start.share, "suits": tuple(self.capacity)}
            self.leases[start.job] = Lease(job=start.job, shape=shape, start=self.now, **where)
        for stop in decision.stops:
            self.leases[stop.job] = replace(self.leases[stop.job], stopped_at=self.now)
            self.stops.append(stop)
        return bool(decision.starts or decision.stops)

    def settle(self):
        """Gives the passes that it took."""
        return next(passes for passes in range(20) if not self.step())

    def next_event(self):
        return min([self.wake or math.inf, *map(self._end, self.leases.values())])

    def run_until(self, moment, each_time=lambda: None):
        self.settle()
        while (then := self.next_event()) <= moment and then < math.inf:
            each_time()
            self.now = then
            each_time()
            for lease in [each for each in self.leases.values() if self._end(each) <= then]:
                del self.leases[lease.job]
                is_done = then >= lease.start + self.jobs[lease.job][1]
                causes = [stop.cause for stop in self.stops[-64:] if stop.job == lease.job]
                self.runs.append((lease.job, lease.start, then, is_done or self._checkpoints))
                if not is_done and causes[-1] in ("reclaim", "resize"):
                    shape, seconds = self.jobs[lease.job]
                    self.jobs[lease.job] = shape, seconds - (then - lease.start) * self._checkpoints
                    self._queue(lease.job)
            self.settle()
        each_time()
        self.now = moment

    def held(self, group):
        return (
            sum(each.amount for each in self.leases.values() if each.shape.group == group) / WHOLE
        )

    def _queue(self, job):
        bisect.insort(self.lanes.setdefault(self.jobs[job][0], []), job)

    def _end(self, lease):
        stop = math.inf if lease.stopped_at is None else lease.stopped_at + self.rules.grace_s
        return min(stop, lease.start + self.jobs[lease.job][1])


class Guarantees:
    """The longest that a team's oldest waiting job has had room in its quota, and not started."""

    def __init__(self, simulation):
        self._simulation, self._since, self.worst_s = simulation, {}, 0.0

    def note(self):
        simulation, since = self._simulation, {}
        for name, team in simulation.rules.teams.items():
            heads = [
                jobs[0] for shape, jobs in simulation.lanes.items() if jobs and shape.team == name
            ]
            if heads and simulation.held(name) + simulation.jobs[min(heads)][0].least <= team.quota:
                # Any start of that team's is service, whichever of its jobs it was.
                key = (
                    name,
                    max(
                        (
                            each.start
                            for each in simulation.leases.values()
                            if each.shape.team == name
                        ),
                        default=0,
                    ),
                )
                since[key] = self._since.get(key, simulation.now)
                self.worst_s = max(self.worst_s, simulation.now - since[key])
        self._since = since
