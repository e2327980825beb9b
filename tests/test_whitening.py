import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agem.config.schema import WhitenConfig
from agem.whitening import choice
from agem.whitening.fitting import Setting, Spectrum, learned


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def descriptors(count, seed=0, channels=32):
    return unit(1 + np.random.default_rng(seed).normal(size=(count, channels)) * np.linspace(1, 0.1, channels))


@given(
    st.integers(1, 60), st.integers(1, 3), st.floats(0, 1), st.sampled_from([0.0, 1.0]), st.sampled_from([None, 8, 100])
)
def test_any_sample_gives_a_usable_projection(count, copies, strength, shrinkage, dimensions):
    sample = np.repeat(descriptors(count), copies, axis=0)
    projection = Spectrum(sample).projection(Setting(1.0, strength, shrinkage, dimensions))
    photos = projection.apply(np.vstack([sample[::copies], descriptors(10, seed=1)]))
    assert photos.shape[1] == min(dimensions or 32, 32)
    np.testing.assert_allclose(np.linalg.norm(photos, axis=1), 1, atol=1e-4)
    assert ((photos @ photos.T).argmax(1) == np.arange(len(photos))).all()
    assert projection.axes is None or np.linalg.norm(projection.axes, axis=1).max() <= 101


@pytest.mark.parametrize("strength", [0.5, 1.0])
def test_strength_is_the_exponent(strength):
    sample = descriptors(3000)
    axes = Spectrum(sample).projection(Setting(1.0, strength)).axes
    variances = np.linalg.eigvalsh(np.cov(sample.T))[::-1]
    covariance = np.cov((sample @ axes.T).T)
    np.testing.assert_allclose(
        covariance / covariance[0, 0], np.diag((variances / variances[0]) ** (1 - strength)), atol=1e-3
    )


def test_learned_whitening_suppresses_what_differs_within_pairs():
    rng = np.random.default_rng(0)
    sample = unit(
        np.repeat(rng.normal(size=(300, 16)), 2, axis=0) + rng.normal(size=(600, 16)) * ([5] * 4 + [0.1] * 12)
    )

    def partners_found(vectors):
        return ((vectors @ vectors.T - 2 * np.eye(600)).argmax(1) == np.arange(600) ^ 1).mean()

    projection = learned(sample, np.arange(600).reshape(-1, 2), Setting(1.0, 1.0, 0.0, 14))
    assert partners_found(sample) < 0.2
    assert partners_found(projection.apply(sample)) > 0.9


def test_the_rule_leaves_small_collections_alone():
    assert choice.choose(Spectrum(descriptors(100)), WhitenConfig(), None)[0] == Setting()
    assert choice.choose(Spectrum(descriptors(600)), WhitenConfig(), None)[0] == Setting(0.5)


def test_validation_overrules_the_rule_only_with_evidence():
    spectrum, rng = Spectrum(descriptors(100)), np.random.default_rng(0)
    clear = choice.choose(
        spectrum, WhitenConfig(), lambda projection: np.full(20, 0.5 if projection.axes is None else 0.7)
    )
    assert clear[0].strength > 0

    def one_lucky_query(projection):
        return np.r_[0.1 if projection.axes is None else rng.uniform(0.5, 1), np.full(19, 0.5)]

    assert choice.choose(spectrum, WhitenConfig(), one_lucky_query)[0] == Setting()
