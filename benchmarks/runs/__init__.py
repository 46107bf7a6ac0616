"""Whole agent runs, directly and through Headway."""
