"""Lengths, costs, waits and the autoscaling signal."""
