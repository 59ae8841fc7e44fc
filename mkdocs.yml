site_name: jaxdrop
use_directory_urls: false # So that the pages also open as files.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The hooks add index.md, changelog.md, reference/, notebooks/ and pygments.css.
hooks: [docs/render/hooks.py]
exclude_docs: render/*.py
watch: [README.md, CHANGELOG.md, jaxdrop, notebooks]

nav:
  - Home: index.md
  - Start:
      - Your framework: frameworks.md
      - Accelerate: accelerate.md
      - Convert: convert.md
      - Recipes: recipes.md
      - Porting: porting.md
  - Topics:
      - Flax modules: flax.md
      - Attention: attention.md
      - Skipping: skipping.md
      - Uncertainty: uncertainty.md
      - Guarantees: guarantees.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Overview: api.md
      - jaxdrop: reference/jaxdrop.md
      - jaxdrop.linen: reference/linen.md
      - jaxdrop.nnx: reference/nnx.md
      - jaxdrop.schedules: reference/schedules.md
      - jaxdrop.mc: reference/mc.md
      - jaxdrop.plot: reference/plot.md
      - jaxdrop.dl4j: reference/dl4j.md
      - jaxdrop.typing: reference/typing.md
  - Notebooks:
      - Tour: notebooks/tour.md
      - Accelerate and skip: notebooks/accelerate.md
      - Schedules: notebooks/schedules.md
      - Uncertainty: notebooks/uncertainty.md
      - Speed: notebooks/speed.md
  - Project:
      - Architecture: architecture.md
      - Changelog: changelog.md

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code instead, so that a page loads nothing from outside.
  navigation_depth: 2
extra_css: [render/pygments.css, render/extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/render/docstrings.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 1
            inherited_members: [__call__]
            line_length: 80
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
