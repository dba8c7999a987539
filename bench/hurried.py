"""`python -m bench.hurried meter|broker ...`: the real program, on a clock that can leap ahead."""

import os
import signal
import sys
import threading
import time
import types

from bench.cost import footprint

DAY_S = 86400
_ahead_s = 0.0


def _hurry(clock: str) -> None:
    real = getattr(time, clock)
    setattr(time, clock, lambda: real() + _ahead_s)


def _leap(seconds: float) -> None:
    global _ahead_s
    _ahead_s += seconds


def meter(days: str, *arguments: str) -> None:
    """Every pause between polls passes at once. It prints its footprint at each day's end."""
    from gpurail.cli.main import call
    from gpurail.usage import recorder

    output = os.dup(1)  # `run` leaves the stream itself to the job

    class Pause(threading.Event):
        def wait(self, timeout: float | None = None) -> bool:
            if (day := _ahead_s // DAY_S) >= int(days):
                return super().wait()
            _leap(timeout or 0)
            if _ahead_s // DAY_S > day:
                os.write(output, b"%d %d\n" % footprint(os.getpid()))
            return self.is_set()

    _hurry("time")
    _hurry("monotonic")
    recorder.threading = types.SimpleNamespace(Thread=threading.Thread, Event=Pause)
    sys.exit(call(arguments))


def broker() -> None:
    """An hour passes at each SIGUSR1."""
    from gpurail.base.config import load_settings
    from gpurail.broker import address, server

    os.makedirs(address.find(load_settings()).folder)
    _hurry("time")
    signal.signal(signal.SIGUSR1, lambda *_: _leap(3600))
    server.main()


if __name__ == "__main__":
    {"meter": meter, "broker": broker}[sys.argv[1]](*sys.argv[2:])
