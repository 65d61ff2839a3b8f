site_name: gradoracle
strict: true
use_directory_urls: false # So that the built site can be read from disk.
exclude_docs: generate/
hooks: [docs/generate/hooks.py]
watch: [README.md, CHANGELOG.md, gradoracle]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: false
            show_overloads: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - migrating.md
      - triton.md
      - training.md
      - jax.md
      - search.md
      - pytest.md
      - fixtures.md
      - sweeps.md
  - Understanding:
      - verdicts.md
      - bound.md
  - Reference:
      - api.md
      - cli.md
      - definitions.md
      - gpu.md
      - frameworks.md
      - operators.md
      - fixture-format.md
  - Results:
      - benchmarks.md
      - faults-found.md
  - Development:
      - contributing.md
      - architecture.md
      - changelog.md
