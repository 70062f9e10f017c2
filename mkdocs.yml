site_name: plait
site_description: Fast, checked collective communication between processes on CPUs
site_dir: build/site
strict: true
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Getting started: index.md
  - Moving to plait: moving.md
  - Guides:
      - collectives.md
      - messages.md
      - objects.md
      - shared-arrays.md
      - launching.md
      - torch.md
      - mpi.md
      - interop.md
      - faults.md
      - clusters.md
      - networks.md
      - adasum.md
      - keras.md
      - resharding.md
      - autosharding.md
      - algorithms.md
      - cost.md
      - synthesis.md
      - msccl.md
      - A slow alltoall: slow-alltoall.md
      - bench.md
      - examples.md
  - Figures:
      - speed.md
      - predictions.md
  - Look-up:
      - errors.md
      - settings.md
      - files.md
      - limits.md
      - architecture.md
      - reference.md
