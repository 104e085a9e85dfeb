"""Jobs run side by side, and nothing is left running however they end."""

import io
import signal
import subprocess
import threading
import time
from functools import partial

import pytest

from fuser.runtime.toolchain import run_parallel


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def test_jobs_overlap_and_results_keep_their_order():
    everyone = threading.Barrier(3, timeout=10)

    def job(number):
        everyone.wait()
        time.sleep(0.02 * (3 - number))
        return number

    assert run_parallel([partial(job, number) for number in range(3)], 3, "test") == [0, 1, 2]
    assert run_parallel([], 3, "test") == []


def test_the_first_failure_in_job_order_wins_and_stops_the_queue():
    started = []

    def fail(delay, message):
        time.sleep(delay)
        raise ValueError(message)

    def later():
        started.append(None)
        time.sleep(0.01)

    with pytest.raises(ValueError, match="slow"):
        run_parallel([partial(fail, 0.2, "slow"), partial(fail, 0, "fast"), *[later] * 200], 2, "test")
    assert len(started) < 200


def test_ctrl_c_leaves_no_subprocess():
    children = []

    def job():
        with subprocess.Popen(["sleep", "0.3"]) as child:
            children.append(child)
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            run_parallel([job] * 5, 1, "test")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [child.returncode for child in children] == [0]


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0.05, True), (False, 0.05, False), (True, 60, False)])
def test_a_bar_appears_only_on_a_terminal_and_after_the_delay(monkeypatch, terminal, delay, shown):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr("fuser.runtime.toolchain.parallel._BAR_DELAY_SECONDS", delay)
    run_parallel([partial(time.sleep, 0.3)], 1, "compiling")
    assert "compiling" in stderr.getvalue() if shown else not stderr.getvalue()


def test_works_in_a_daemon_process_of_a_script_with_no_main_guard(codes, python):
    script = f"""
        import multiprocessing
        from functools import partial
        from fuser.runtime.toolchain import Toolchain, run_parallel

        def work():
            launchers = run_parallel([partial(Toolchain().load, {codes.c()!r})] * 2, 2, "test")
            print([launch(1) for launch in launchers])

        daemon = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        daemon.start()
        daemon.join()
    """
    assert python(script) == "[2, 2]\n"
