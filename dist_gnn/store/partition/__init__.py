"""From users' tables to a stored graph. `pipeline.py` lists the stages."""
