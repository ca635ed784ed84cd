site_name: NAGO
site_description: Neural architecture search over generators of networks
strict: true
use_directory_urls: false  # So that site/index.html works without a server.

theme:
  name: mkdocs
  navigation_depth: 3

hooks:
  - docs/site_hooks.py

exclude_docs: |
  *.py
  __pycache__/
  benchmark_sections/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - install.md
  - A model:
      - tutorial.md
      - auto.md
      - data.md
      - shapes.md
      - groups.md
      - exporting.md
      - board.md
  - Research:
      - concepts.md
      - generator.md
      - searching.md
      - methods.md
      - trunks.md
      - training.md
      - reports.md
      - refining.md
      - cells.md
      - clusters.md
      - gpu.md
      - plugins.md
      - claims.md
  - Reference:
      - commands.md
      - settings.md
      - api.md
      - benchmarks.md
      - formats.md
      - upgrading.md
      - citing.md
      - code.md
