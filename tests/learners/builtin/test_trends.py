import numpy as np
import pandas as pd
import pytest

from daskstack import StackingRegressor, TimeFolds


@pytest.mark.parametrize("seed", range(2))
def test_linear_model_stays_near_the_target_after_its_training_period(seed):
    """Within a year or two, splines of the date and of the day of the year are collinear."""
    rng, days = np.random.default_rng(seed), np.arange(4 * 365).repeat(10)
    episodes = pd.Series(rng.normal(size=days.max() + 1)).ewm(span=10).mean().to_numpy()
    frame = pd.DataFrame({"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")})
    frame["y"] = np.sin(2 * np.pi * days / 365) + 4 * episodes[days] + rng.normal(0, 0.1, len(days))
    losses = StackingRegressor(["linear"], cv=TimeFolds("day")).fit(frame, "y").leaderboard_["loss"]
    assert losses["linear"] < 1.15 * losses["constant"]
