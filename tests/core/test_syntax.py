import gc
import time
from concurrent.futures import ThreadPoolExecutor

from tiltyard.core.syntax import literal_eval


def test_threads_read_literals_while_garbage_is_collected():
    value = [[at] for at in range(300)]

    def read(depth):
        return read(depth - 1) if depth else literal_eval(repr(value))

    def give_way(*_):  # As a finaliser may, in the middle of a parse.
        time.sleep(1e-4)

    thresholds = gc.get_threshold()
    gc.set_threshold(100, 10**6, 10**6)
    gc.callbacks.append(give_way)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, range(12))) == [value] * 12
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*thresholds)
