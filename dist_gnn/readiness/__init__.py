"""What `dist-gnn check` asks of each machine and each worker."""
