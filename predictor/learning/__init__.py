"""Learning from live traffic, with no I/O, clock or threads. Only `retraining` imports XGBoost."""
