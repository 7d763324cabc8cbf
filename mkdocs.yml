# `make docs` builds this. docs/site/hooks.py makes the navigation from docs/index.md, and generates the API reference.
site_name: Packtrain
strict: true
use_directory_urls: false  # so that the site also works from files
hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/*
  !/site/style.css
extra_css: [site/style.css]
validation: {absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false  # the theme would load its fonts from another host
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [platform, models]
          options:
            allow_inspection: false  # it reads the source, so that it needs neither torch nor Ray
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            preload_modules: [packtrain_models]
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
