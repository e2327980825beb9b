import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

from agem.images import views
from agem.search import blas, geometry
from agem.search.rerank import NAMES, rerank
from tests.test_whitening import unit


def unverified(positions):
    return np.zeros(len(positions))


def ranked(name, query, database, verify=unverified):
    first = np.argsort(-database @ query, kind="stable")
    return first[rerank(name, query, database[first], lambda at: verify(first[at]))[0]].tolist()


def along_an_arc(degrees, rng):
    angles = np.radians(degrees)
    return unit(np.c_[np.cos(angles), np.sin(angles), rng.normal(size=(len(angles), 126)) / 100])


def strangers(count, cosine, rng):
    others = unit(np.c_[np.zeros((count, 2)), rng.normal(size=(count, 126))])
    return unit(cosine * np.eye(128)[0] + np.sqrt(1 - cosine**2) * others)


@given(st.sampled_from(NAMES[1:]), st.integers(1, 50), st.integers(1, 50))
def test_any_shortlist_is_only_reordered(name, count, distinct):
    rng = np.random.default_rng(count)
    shortlist = unit(rng.normal(size=(distinct, 16)))[rng.integers(distinct, size=count)]
    order, scores = rerank(name, shortlist[0], shortlist, unverified)
    assert sorted(order) == list(range(count))
    assert np.isfinite(scores).all() and (np.diff(scores) <= 0).all()


@pytest.mark.parametrize("name", ["best", "diffusion"])
def test_a_chain_of_views_is_followed(name):
    rng = np.random.default_rng(0)
    database = np.vstack([along_an_arc(np.arange(10, 81, 10), rng), strangers(100, 0.45, rng)])
    query = np.eye(128, dtype=np.float32)[0]
    assert np.argsort(-database @ query).tolist().index(7) > 100
    assert sorted(ranked(name, query, database)[:8]) == list(range(8))


@pytest.mark.parametrize("name", ["qe", "dba"])
def test_expansion_lifts_the_next_view(name):
    rng = np.random.default_rng(0)
    database = np.vstack([along_an_arc([25, 35, 45, 62], rng), strangers(50, 0.5, rng)])
    assert ranked(name, np.eye(128, dtype=np.float32)[0], database).index(3) == 3


def test_a_crowd_does_not_outvote_an_object_with_two_photos():
    rng = np.random.default_rng(0)
    crowd = unit(strangers(1, 0.6, rng) + rng.normal(size=(200, 128)) / 40)
    database = np.vstack([along_an_arc([35, -42], rng), crowd, strangers(100, 0.2, rng)])
    assert ranked("best", np.eye(128, dtype=np.float32)[0], database)[:2] == [0, 1]


def test_verification_lifts_a_confirmed_photo():
    rng = np.random.default_rng(0)
    database = np.vstack([strangers(20, 0.5, rng), strangers(1, 0.3, rng)])
    assert ranked("geometry", np.eye(128, dtype=np.float32)[0], database, lambda rows: 100 * (rows == 20))[0] == 20


def test_geometry_matches_a_warped_view_and_not_a_stranger():
    def textured(seed):
        return Image.frombytes("RGB", (50, 40), random.Random(seed).randbytes(6000)).resize(
            (400, 320), Image.Resampling.BICUBIC
        )

    candidates = [views.perspective(textured(1), random.Random(0)).rotate(40), textured(2), Image.new("RGB", (9, 9))]
    counts = geometry.count_inliers(
        geometry.local_features(textured(1)), [*map(geometry.local_features, candidates), None]
    )
    assert counts[0] > 40 and counts[1] < 12 and not counts[2:].any()


def test_overlapping_searches_leave_numpys_threads_as_they_were():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool.get("threading_layer") == "pthreads"}

    with threadpool_limits(2, "blas"):
        first, second = blas.single_threaded(), blas.single_threaded()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in threads()
        second.__exit__(None, None, None)
        assert threads() == {2}
