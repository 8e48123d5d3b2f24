site_name: cleanrl-compressed
site_dir: build/site
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, cleanrl_compressed]

theme:
  name: readthedocs
  highlightjs: false # That would come from another host. Pygments colours the code instead.

extra_css: [docs/site.css]
extra_javascript: [docs/site.js]

markdown_extensions:
  - codehilite: { noclasses: true, guess_lang: false }
  - toc: { permalink: true }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  *.py.md
  LICENSE.md
  benchmark/

nav:
  - Home: README.md
  - docs/tutorial.md
  - The algorithms:
      - docs/ppo-any-env.md
      - docs/dqn.md
      - docs/rainbow.md
      - docs/ppo.md
      - docs/ddpg.md
      - docs/drqv2.md
      - docs/rlpd.md
      - docs/rnnsac.md
      - docs/imitation.md
      - docs/cql.md
      - docs/full-length.md
  - Running them:
      - docs/runs.md
      - docs/envs.md
      - docs/deploying.md
      - docs/devices.md
      - docs/sweeps.md
      - docs/report.md
      - docs/hub.md
  - What you bring:
      - docs/migrating.md
      - docs/models.md
      - docs/datasets.md
  - Your own code:
      - docs/compressed-array.md
      - docs/adapters.md
      - docs/recipes.md
      - docs/new-algorithm.md
      - docs/reference.md
  - The compression:
      - docs/codecs.md
      - docs/benchmarks.md
      - docs/formats.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
