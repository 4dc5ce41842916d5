"""Training methods as scikit-learn estimators, and their cross-validation."""
