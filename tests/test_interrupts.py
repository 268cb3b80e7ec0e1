import ctypes
import multiprocessing
import signal
import sys
import threading
import time
from contextlib import suppress

import duckdb
import pytest

from ulter.interrupts import honouring_stops


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM])
def ask_to_stop(request):
    usual = signal.signal(request.param, signal.default_int_handler)
    yield lambda: signal.raise_signal(request.param)
    signal.signal(request.param, usual)


def test_a_stop_that_a_library_turns_into_an_error(ask_to_stop):
    with duckdb.connect(config={"threads": 1}) as database, pytest.raises(KeyboardInterrupt), honouring_stops():
        threading.Timer(0.2, ask_to_stop).start()
        database.sql("SELECT sum(hash(range)) FROM range(100_000_000_000)").fetchall()


def test_a_stop_that_a_callback_drops(ask_to_stop):
    with pytest.raises(KeyboardInterrupt), honouring_stops():
        ctypes.CFUNCTYPE(None)(ask_to_stop)()
        time.sleep(30)


def test_a_stop_that_a_library_swallows(ask_to_stop):
    with pytest.raises(KeyboardInterrupt), honouring_stops() as stop_if_asked:
        with suppress(BaseException):
            ask_to_stop()
        stop_if_asked()


def test_other_faults_and_the_signals_of_workers_are_no_stop(ask_to_stop, monkeypatch):
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", dropped.append)
    with pytest.raises(BaseException) as caught, honouring_stops():
        worker = multiprocessing.get_context("fork").Process(target=ask_to_stop)
        worker.start()
        worker.join()
        ctypes.CFUNCTYPE(None)(lambda: 1 / 0)()
        raise KeyError
    assert caught.type is KeyError and worker.exitcode == 1
    assert [each.exc_type for each in dropped] == [ZeroDivisionError]
