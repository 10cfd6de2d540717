"""What users are told about graphs and runs."""
