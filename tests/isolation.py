"""A process to run a sweep's trials in, so that a crash or a hang costs one trial and not the sweep."""

import faulthandler
import gc
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

MOST_SECONDS = 900
MOST_TRIALS = 250  # Each kernel stays mapped, and a process may have only so many mappings.


class Crashed(Exception):
    pass


def _trial(fn, *args):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    faulthandler.enable()
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        return fn(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()
        gc.collect()
        gc.freeze()  # Or each full collection would walk the tracers' caches again.


class Worker:
    """Forked, so what the caller has imported is ready. The caller must not have started OpenMP's threads."""

    def __init__(self):
        self.pool, self.trials = None, 0

    def run(self, fn, *args):
        if self.pool is None:
            gc.freeze()
            self.pool, self.trials = ProcessPoolExecutor(1, multiprocessing.get_context("fork")), 0
        self.trials += 1
        try:
            return self.pool.submit(_trial, fn, *args).result()
        except BrokenProcessPool:
            self.trials = MOST_TRIALS
            raise Crashed(f"the process died, or ran for more than {MOST_SECONDS} seconds") from None
        finally:
            if self.trials == MOST_TRIALS:
                self.close()

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None
