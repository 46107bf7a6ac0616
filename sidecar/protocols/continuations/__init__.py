"""Joins the parts of a paused or broken answer into one. Each API that can be resumed has a file here."""
