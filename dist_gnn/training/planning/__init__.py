"""What is decided and checked before any worker starts."""
