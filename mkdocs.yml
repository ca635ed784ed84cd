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
  - Tutorial: tutorial.md
  - How-to:
      - install.md
      - auto.md
      - data.md
      - shapes.md
      - groups.md
      - searching.md
      - trunks.md
      - reports.md
      - training.md
      - exporting.md
      - board.md
      - refining.md
      - cells.md
      - clusters.md
      - gpu.md
      - plugins.md
      - tables.md
      - upgrading.md
  - Concepts:
      - concepts.md
      - gain.md
      - generator.md
      - methods.md
      - mobo-bnn.md
      - speed.md
      - claims.md
      - glossary.md
  - Reference:
      - commands.md
      - settings.md
      - api.md
      - formats.md
      - benchmarks.md
      - citing.md
      - code.md
