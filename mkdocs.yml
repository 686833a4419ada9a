site_name: gradopt_jax
site_dir: build/site
strict: true
nav:
  - index.md
  - Tasks:
      - synced.md
      - methods.md
      - sites.md
      - sharded.md
      - chunks.md
      - statistics.md
      - checkpoints.md
  - Reference:
      - all-reduce.md
      - frameworks.md
      - troubleshooting.md
      - measurements.md
      - architecture.md
      - api.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            docstring_options:
              warn_missing_types: false
