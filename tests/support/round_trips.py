"""A proxy that counts how often its client waits for the server."""

import time
from concurrent.futures import wait

from .concurrency import run_in_thread
from .proxy import TO_CLIENT, TO_SERVER, FaultProxy

# A client that has sent nothing for this long is taken to be waiting.
SILENCE_SECONDS = 0.05
MAX_ATTEMPTS = 6


class RoundTripCounter(FaultProxy):
    """Holds every response until the client is silent, so that it passes only those it needs."""

    _is_counting = False
    _last_sent = None

    def _run_triggers(self, link, direction, byte_count):
        if self._is_counting and direction == TO_SERVER:
            link.stall(TO_CLIENT)
            self._last_sent = time.monotonic()

    def count_once(self, function):
        self._is_counting, self._last_sent = True, None
        future, count = run_in_thread(function), 0
        while not wait([future], 0.005).done:
            if self._last_sent and time.monotonic() - self._last_sent > SILENCE_SECONDS:
                self._last_sent, count = None, count + 1
                self.resume()
        self._is_counting = False
        self.resume()
        future.result()
        return count

    def assert_count(self, function, expected, prepare=lambda: None):
        """A descheduled client or the periodic catalog check adds to a count, so it is retried."""
        counts = []
        while len(counts) < MAX_ATTEMPTS and min(counts, default=expected + 1) > expected:
            prepare()
            counts.append(self.count_once(function))
        assert min(counts) == expected, counts
