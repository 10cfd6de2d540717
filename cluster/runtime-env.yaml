# ray job submit --runtime-env cluster/runtime-env.yaml -- python -m dist_gnn train …
#
# The job runs the code and configs of the folder that it is submitted from. The machines bring the
# dependencies, as the images and launcher configs here arrange.
working_dir: .
excludes: [.git, .venv, /data, /graphs, /runs, /tests, /docs, "*.parquet"]
env_vars:
  PYTHONUNBUFFERED: "1"
