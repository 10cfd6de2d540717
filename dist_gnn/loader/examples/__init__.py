"""What is predicted: the target, its labels and splits, and what each example may see."""
