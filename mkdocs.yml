site_name: mesokin
site_description: Stochastic biochemical reaction networks on JAX
strict: true
exclude_docs: features.py

theme:
  name: readthedocs
  navigation_depth: 3

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            docstring_section_style: list
            # Equinox makes a module's fields its arguments, which a static reader cannot see.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_", "!^(as_start|draw_start|checked|reviewed|kinetics|declared_values)$"]

nav:
  - Which method to use: index.md
  - Models:
      - models.md
      - events.md
      - cells.md
      - files.md
      - antimony.md
      - export.md
  - Methods:
      - methods.md
      - rate-equations.md
      - linear-noise.md
      - simulation.md
      - gradients.md
      - switches.md
      - oscillators.md
      - approximate.md
      - master-equation.md
      - rare-events.md
      - devices.md
  - Data:
      - data.md
      - filtering.md
      - fitting.md
      - mixed-effects.md
      - judging-fits.md
      - many-genes.md
      - posteriors.md
      - saving-fits.md
      - petab.md
  - Benchmarks:
      - benchmarks.md
      - error-benchmarks.md
      - gradient-benchmarks.md
      - rare-benchmarks.md
      - filter-benchmarks.md
      - fitting-benchmarks.md
      - petab-benchmarks.md
      - sbml-benchmarks.md
  - Reference:
      - api.md
      - development.md
