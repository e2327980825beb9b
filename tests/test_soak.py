"""The short form of `python -m tests.soak`."""

from tests import soak


def test_killed_runs(anywhere):
    assert soak.kill_runs(anywhere, kills=3).startswith("3 kills")


def test_failing_writes(anywhere):
    stride = 8 if anywhere.store.folder.is_local else 14  # a night takes twice as long on the S3 server
    assert int(soak.fail_writes(anywhere, stride).split()[0]) >= 40 // stride
