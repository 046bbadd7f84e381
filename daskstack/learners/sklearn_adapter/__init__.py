"""Training any scikit-learn estimator or pipeline on the original columns."""
