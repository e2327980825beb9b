"""The short form of `python -m tests.soak`."""

from tests import soak


def test_killed_runs(anywhere):
    assert soak.kill_runs(anywhere, kills=3).startswith("3 kills")


def test_failing_writes(anywhere):
    assert int(soak.fail_writes(anywhere, stride=8).split()[0]) >= 5
