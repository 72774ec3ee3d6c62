import os
import time
from contextlib import closing

import pytest

from framer.utils.errors import FramerError
from framer.utils.subprocess_worker import SubprocessWorker


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [(time.sleep, 1000, "timed out after 2 s"), (os._exit, 1, "crashed"), (int, "x", "invalid literal")],
)
def test_worker_reports_failure_and_recovers(function, argument, message):
    with closing(SubprocessWorker(timeout=2)) as worker:
        with pytest.raises(FramerError, match=message):
            worker.call(function, argument)
        assert worker.call(abs, -3) == 3
