"""The workers of a job: their places, their shards and what they do together. Nothing here knows Ray."""
