"""Times work in a GPU's queue, which runs behind the host."""

import time

import torch


class Timestamp:
    """The moment when the device finishes all that is queued so far. On a CPU, that is now."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = None if device.type == "cpu" else torch.Event(enable_timing=True)
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        """Block until that moment. Work that was queued later keeps running."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1e3
