"""Starting Ray Train's workers, and joining them in a process group."""
