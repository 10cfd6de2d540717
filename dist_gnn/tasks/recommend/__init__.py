"""Recommendations: ranking all destinations for each source.

`task.py` is the way in for tasks, and `prediction/recommending.py` the way in for scoring and requests.
"""
