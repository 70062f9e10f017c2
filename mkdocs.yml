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
  - Tutorial: index.md
  - Write a program:
      - collectives.md
      - messages.md
      - shared-arrays.md
      - interop.md
      - examples.md
  - Port it:
      - torch.md
      - mpi.md
      - moving.md
  - Run it:
      - launching.md
      - faults.md
      - clusters.md
      - security.md
  - Train:
      - adasum.md
      - keras.md
      - resharding.md
      - autosharding.md
  - Tune:
      - bench.md
      - cost.md
      - synthesis.md
      - msccl.md
      - algorithms.md
  - Reference:
      - errors.md
      - settings.md
      - files.md
      - limits.md
      - speed.md
      - predictions.md
      - API: reference.md
  - Design: architecture.md
