"""Measurements of Headway, and the real servers that they share with the end-to-end tests."""
