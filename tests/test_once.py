import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvsim.util.once import Once


def test_a_value_is_made_once_and_holds_up_no_other():
    once, made, is_making, go_on = Once(), [], threading.Event(), threading.Event()

    def make():
        is_making.set()
        made.append(go_on.wait(60))
        return object()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(once.get, "slow", make) for _ in range(4)]
        is_making.wait(60)
        assert once.get("other", lambda: 1) == 1
        go_on.set()
    assert made == [True]
    assert len({future.result() for future in futures}) == 1


def test_a_failure_is_not_kept():
    once = Once()
    with pytest.raises(ZeroDivisionError):
        once.get("key", lambda: 1 / 0)
    assert once.get("key", lambda: 2) == 2
