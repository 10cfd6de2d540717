"""What a run writes while it trains: checkpoints, logs and its status."""
