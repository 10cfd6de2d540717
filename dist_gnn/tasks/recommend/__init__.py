"""Recommendations: ranking all destinations for each source."""
