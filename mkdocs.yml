# The manual as a site: python3 scripts/dev.py docs
site_name: farside
site_description: Run a function or a command with the CPUs, memory and GPUs it asks for.
strict: true
use_directory_urls: false

nav:
  - Learn:
      - Getting started: index.md
      - learn/tutorial.md
      - learn/concepts.md
      - Examples: examples/index.md
  - Guides:
      - guides/existing-script.md
      - guides/pytorch.md
      - guides/hugging-face.md
      - guides/hydra.md
      - guides/notebooks.md
      - guides/sweeps.md
      - guides/pipelines.md
      - guides/debugging.md
      - guides/from-submitit.md
      - guides/from-sbatch.md
  - Reference:
      - Interfaces:
          - reference/python.md
          - reference/api.md
          - reference/cli.md
          - reference/commands.md
          - reference/options.md
          - reference/options-by-target.md
      - Targets:
          - reference/local.md
          - reference/docker.md
          - reference/ssh.md
          - reference/slurm.md
          - reference/kubernetes.md
          - reference/clouds.md
          - reference/platforms.md
          - reference/backends.md
      - What a job gets:
          - reference/travel.md
          - reference/data.md
          - reference/files.md
          - reference/gpus.md
          - reference/distributed.md
      - Many jobs:
          - reference/pipelines.md
          - reference/cache.md
          - reference/sweeps.md
      - Following jobs:
          - reference/runs.md
          - reference/ui.md
          - reference/board.md
          - reference/notify.md
          - reference/terminal.md
          - reference/computers.md
          - reference/cleaning.md
      - Other tools:
          - reference/hydra.md
          - reference/joblib.md
          - reference/convert.md
      - When a job fails:
          - reference/troubleshooting.md
          - reference/failures.md
          - reference/debugging.md
      - About:
          - reference/limits.md
          - reference/security.md
          - Changelog: changelog.md
  - Internals:
      - contributing.md
      - internals/architecture.md
      - internals/storage.md
      - internals/testing.md
      - internals/faults.md
      - internals/performance.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css:
  - assets/site.css

extra_javascript:
  - assets/search.js

plugins:
  - search:
      # So that a pasted message is found by its rarer words, whatever punctuation they have.
      pipeline: [stopWordFilter, trimmer]
      separator: '[\s\-,:;()`"]+'

hooks:
  - scripts/manual/outside_links.py
  - scripts/manual/same_rendering.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that a git host makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
