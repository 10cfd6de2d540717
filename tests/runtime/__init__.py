"""A package, so that the shared cluster stops after these tests: an idle Ray takes a tenth of a core."""
