"""Examples that a `PREDICT` query defines."""
