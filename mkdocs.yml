site_name: Tiltyard
site_dir: build/site
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/reference.py]
exclude_docs: |
  *.py
  __pycache__/
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - tutorial.md
  - Tasks:
      - finetune.md
      - feedback.md
      - images.md
      - models.md
      - labels.md
      - structured.md
      - distill.md
      - tune.md
      - serve.md
      - api.md
      - data.md
      - duels.md
      - metrics.md
      - endpoints.md
      - judge.md
      - use.md
      - grpo.md
      - environments.md
      - own-method.md
      - pretrain.md
      - recipes.md
      - reports.md
      - runs.md
      - keys.md
      - scale.md
  - Other kinds of model: [chess.md, agent.md, robot.md]
  - Reference:
      - glossary.md
      - commands.md
      - python.md
      - performance.md
      - migrating.md
      - architecture.md
