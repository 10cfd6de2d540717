site_name: dist-gnn
use_directory_urls: false  # so that the pages also open from disk
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # the site loads nothing from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

plugins:
  - search: {separator: '[\s\-.,:=()/]+'}  # so that `feature_bits` finds `model.feature_bits`

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Contents: index.md
  - Overview: overview.md
  - Guides:
      - guides/first-model.md
      - guides/new-nodes.md
      - guides/start-a-cluster.md
      - guides/large-graphs.md
      - guides/several-tables.md
      - guides/databases.md
      - guides/recommendations.md
      - guides/updates.md
      - guides/production.md
      - guides/better-model.md
      - guides/other-graphs.md
      - guides/from-pyg-or-dgl.md
      - guides/own-layers.md
      - guides/tracking.md
  - Reference:
      - reference/commands.md
      - reference/configuration.md
      - reference/defaults.md
      - reference/python.md
      - reference/tables.md
      - reference/schemas.md
      - reference/sources.md
      - reference/partitioning.md
      - reference/updates.md
      - reference/models.md
      - reference/own-models.md
      - reference/loader.md
      - reference/training.md
      - reference/tuning.md
      - reference/time.md
      - reference/queries.md
      - reference/recommendations.md
      - reference/prediction.md
      - reference/serving.md
      - reference/drift.md
      - reference/formats.md
      - changelog.md
  - Internals:
      - architecture.md
      - internals/shards.md
      - internals/gpus.md
      - internals/thresholds.md
      - internals/benchmarks.md
      - internals/loader.md
      - internals/accuracy.md
