import threading
import time

from leyden.child_process import ChannelClosedError
from leyden.engine.process import heartbeat
from tests.running import wait_for


def test_it_beats_during_one_long_step_and_not_during_a_deadlock(monkeypatch):
    monkeypatch.setattr(heartbeat, "_BEAT_SECONDS", 0.01)
    beats, stuck, over = [], threading.Event(), threading.Event()

    def beat():
        if over.is_set():
            raise ChannelClosedError
        beats.append(None)

    def engine():
        heartbeat.Heartbeat(beat)
        while len(beats) < 5:
            time.sleep(0.003)
            time.sleep(0.004)
        stuck.set()
        over.wait()

    threading.Thread(target=engine).start()
    try:
        wait_for(stuck.is_set)
        time.sleep(0.3)
        assert len(beats) <= 8
    finally:
        over.set()
