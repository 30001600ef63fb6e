"""The policy, on processes that only pretend."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden.errors import EngineError, LeydenError
from leyden.server.pool.residence import Residence, Tenant


async def turns(count=30):
    for _ in range(count):
        await asyncio.sleep(0)


class Machine:
    def __init__(self, shares, idle_seconds=0, broken=()):
        self.residence = Residence(idle_seconds)
        self.alive, self.loads, self.broken = [], [], broken
        self.tenants = {name: self._tenant(name, share) for name, share in shares.items()}

    def _tenant(self, name, share):
        async def start():
            self.alive.append(process := Pretence(self, name, share))
            self.loads.append(name)
            return process

        return Tenant(name, (share, 0), start)

    @property
    def names(self):
        return sorted(process.name for process in self.alive)

    def using(self, name):
        return self.residence.using(self.tenants[name])

    async def use(self, names):
        for name in names:
            async with self.using(name):
                await turns()
        await turns()


class Pretence:
    trouble = None

    def __init__(self, machine, name, share):
        self.machine, self.name, self.share = machine, name, share
        self.died = asyncio.Event()

    async def ready(self):
        await turns(3)
        if self.name in self.machine.broken:
            raise LeydenError("its file is cut short.")

    async def run(self):
        await self.died.wait()

    def cut_off(self, reason):
        pass

    async def aclose(self):
        await turns(3)
        self.machine.alive.remove(self)


def test_the_least_recently_used_goes_and_no_more_than_must():
    async def main():
        machine = Machine({"a": 0.3, "b": 0.3, "c": 0.3, "d": 0.3, "large": 0.7})
        await machine.use("abcad")
        assert machine.names == ["a", "c", "d"]
        await machine.use(["large"])
        assert (machine.names, machine.loads) == (["d", "large"], [*"abcd", "large"])

    asyncio.run(main())


def test_a_busy_model_ends_its_replies_but_cannot_keep_another_out():
    async def main():
        machine = Machine({"a": 0.6, "b": 0.6})
        async with machine.using("a"):
            later = [asyncio.create_task(machine.use(name)) for name in "ba"]
            await turns(200)
            assert machine.loads == ["a"]
        await asyncio.gather(*later)
        assert machine.loads == ["a", "b", "a"]

    asyncio.run(main())


def test_an_idle_model_goes_before_a_busy_one_that_is_older():
    async def main():
        machine = Machine(dict.fromkeys("abc", 0.5))
        async with machine.using("a"):
            await machine.use("bc")
            assert machine.names == ["a", "c"]

    asyncio.run(main())


def test_only_the_idle_are_swept():
    async def main():
        machine = Machine(dict.fromkeys("ab", 0.1), idle_seconds=1e-9)
        async with machine.using("a"):
            await machine.use("b")
            machine.residence.sweep()
            await turns()
            assert machine.names == ["a"]

    asyncio.run(main())


def test_an_engine_that_has_stopped_is_replaced():
    async def main():
        machine = Machine({"a": 0.1})
        await machine.use("a")
        machine.alive[0].trouble = "It has made no progress."
        await machine.use("a")
        assert (machine.loads, machine.alive[0].trouble) == (["a", "a"], None)

    asyncio.run(main())


def test_a_failed_load_is_tried_again_by_the_next_request():
    async def main():
        machine = Machine({"a": 1}, broken=["a"])
        with pytest.raises(EngineError, match="a could not be loaded: its file is cut short"):
            await machine.use("a")
        machine.broken = []
        await machine.use("a")
        assert machine.names == ["a"]

    asyncio.run(main())


_CLIENTS = st.tuples(st.sampled_from("abcd"), st.integers(0, 60), st.integers(0, 40), st.sampled_from("...lk"))


@given(st.lists(st.integers(1, 8), min_size=4, max_size=4), st.lists(_CLIENTS, max_size=14))
def test_whatever_comes_memory_suffices_no_reply_is_cut_and_all_are_answered(eighths, clients):
    """A client may leave (l) or kill its engine (k), and the model d never loads."""

    async def main():
        machine = Machine({name: n / 8 for name, n in zip("abcd", eighths, strict=True)}, broken="d")

        async def reply(name, length, kills):
            async with machine.using(name) as process:
                await turns(length)
                assert process in machine.alive or process.died.is_set()
                if kills:
                    process.died.set()

        async def client(name, delay, length, act):
            await turns(delay)
            task = asyncio.create_task(reply(name, length, act == "k"))
            if act == "l":
                await turns(length)
                task.cancel()
            (outcome,) = await asyncio.gather(task, return_exceptions=True)
            assert outcome is None or isinstance(outcome, EngineError if name == "d" else ()) or task.cancelled()

        everyone = asyncio.gather(*(client(*plan) for plan in clients))
        for _ in range(3000):
            assert sum(process.share for process in machine.alive) <= 1
            assert len(set(machine.names)) == len(machine.alive)
            if everyone.done():
                break
            await turns(1)
        everyone.result()
        await machine.residence.close("It stops.")
        assert machine.alive == []

    asyncio.run(main())
