"""A clock that counts training steps, so that no test of `auto` depends on the machine's speed."""

from types import SimpleNamespace

from nago.cli import studies
from nago.pipeline import auto, record, schedule
from nago.train import fit, loop, step


def counted_time(monkeypatch, image_seconds=0.02):
    """Each trained image takes `image_seconds`, and nothing else any time. At `alarm`, the user presses Ctrl-C."""
    clock = SimpleNamespace(now=0.0, alarm=None, image_seconds=image_seconds)
    clock.monotonic = clock.perf_counter = clock.process_time = lambda: clock.now
    call = step.Step.__call__

    def timed(self, images, labels):
        if clock.alarm and clock.now > clock.alarm:
            clock.alarm = None
            raise KeyboardInterrupt
        clock.now += clock.image_seconds * len(images)
        call(self, images, labels)

    monkeypatch.setattr(step.Step, "__call__", timed)
    monkeypatch.setattr(schedule, "_FULL_TRIALS", 6)
    for module in auto, record, fit, loop, studies:
        monkeypatch.setattr(module, "time", clock)
    return clock
