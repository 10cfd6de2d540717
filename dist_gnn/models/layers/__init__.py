"""One layer in each file. `models/__init__.py` lists them."""
