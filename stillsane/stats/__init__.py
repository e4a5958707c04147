"""Statistical tests and estimators. They use no network, disk, clock or environment."""
