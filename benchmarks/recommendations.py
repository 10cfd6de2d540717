"""`recommendation.yaml` on a shop and on films, and a request among a million destinations."""
