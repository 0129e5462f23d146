"""Freed memory stays in the process only while a session runs."""

import platform

import numpy as np
import psutil
import pytest

from benchmarks.support.processes import in_fresh_process
from tests import support

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SIZE = 2**27


def resident():
    return psutil.Process().memory_info().rss


def keeps_what_is_freed():
    block = np.ones(SIZE, np.uint8)
    before = resident()
    del block
    return before - resident() < SIZE / 2


def test_until_the_last_session_leaves():
    """In a fresh process, since the result depends on what earlier tests did to the heap."""
    in_fresh_process(enter_and_leave)


def enter_and_leave():
    outer, inner = (support.make_session(support.small_graph()) for _ in range(2))
    with outer:
        with inner:
            assert keeps_what_is_freed()
        assert keeps_what_is_freed()
        before = resident()
    assert before - resident() > SIZE / 2
