# The site that `make docs` builds. Zensical reads this file.
site_name: toolweave
use_directory_urls: false # so that site/index.html can be read without a server

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - recipes.md
      - glossary.md
  - Tools:
      - tools.md
      - claims.md
      - failures.md
  - Run them:
      - providers.md
      - frameworks.md
      - mcp.md
      - batches.md
  - Save model turns:
      - references.md
      - scripts.md
  - Stay safe:
      - permissions.md
      - sandbox.md
      - journal.md
  - Run in production:
      - tracing.md
      - redis.md
      - temporal.md
  - Test and measure:
      - command-line.md
      - bench.md
      - evaluation.md
  - Look inside:
      - performance.md
      - architecture.md
  - API reference:
      - api/core.md
      - api/providers.md
      - api/integrations.md
      - api/harness.md

theme:
  font: false # so that reading the manual sends no request to a font service
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [orchestrator, adapters, benchmarks]
          options:
            docstring_style: google
            # Options that arrive through **options or a base class are not in the signature.
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            # After private names: members that only toolweave uses, and hooks that a framework calls.
            filters:
              - "!^_"
              - "!^(after_fork|buckets?|guards_service|latency|restore)$"
              - "!^(a?wrap_|prepare_|for_agent$|for_run$|get_ordering$|toolbox$)"
            group_by_category: false
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
