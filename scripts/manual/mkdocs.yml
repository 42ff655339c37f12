site_name: jaxdual
docs_dir: ../../docs
site_dir: ../../build/manual
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/finance.md
      - tutorials/epidemics.md
      - tutorials/physics.md
      - tutorials/cell-biology.md
      - tutorials/neuroscience.md
  - Manual:
      - quick-start.md
      - interface.md
      - methods.md
      - exits-and-laws.md
      - jumps-and-reactions.md
      - networks.md
      - sampling.md
      - estimation.md
      - hidden-states.md
      - neural-estimation.md
      - sweeps.md
      - files.md
      - limits.md
      - reference.md
  - Background:
      - mathematics.md
      - benchmarks.md
      - changelog.md
      - code-map.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            show_source: false
            show_bases: false
