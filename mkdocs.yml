# Build with `mkdocs build`, or preview with `mkdocs serve`. website/hooks.py adds the README as the
# home page, the notebooks, and the reference.
site_name: lampjax
site_dir: build/site
dev_addr: 127.0.0.1:8000
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [website/hooks.py]

theme:
  name: material
  font: false
  icon: {logo: material/lamp}
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Use the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Use the light theme}
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - attr_list
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-.(),]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [build/stubs]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
            line_length: 80

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - coming-from.md
      - porting.md
      - CHANGELOG.md
  - Guides:
      - Write a model:
          - values.md
          - ops.md
          - parameters.md
          - layers.md
          - attention.md
          - structures.md
          - passes.md
      - Train it:
          - training.md
          - data.md
          - monitoring.md
          - checkpoints.md
          - own-loop.md
      - Use a published model:
          - models.md
          - finetuning.md
          - generation.md
          - quantization.md
          - families.md
      - Find a mistake:
          - safety.md
          - debugging.md
      - Run faster and larger:
          - compiling.md
          - gpu.md
          - scale.md
      - Work with other tools:
          - jax.md
          - files.md
          - interop.md
  - Notebooks:
      - notebooks.md
  - Reference:
      - reference.md
  - Inside:
      - speed.md
      - growth.md
      - kernels.md
      - architecture.md
