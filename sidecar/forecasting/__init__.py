"""Forecasts each answer's length, and learns from the answers."""
