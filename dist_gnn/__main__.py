from dist_gnn.cli.main import main

main()
