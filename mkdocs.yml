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
  - Start: [tutorial.md, auto.md, tasks.md, data.md, holdout.md]
  - Train a model: [labels.md, tags.md, spans.md, scores.md, pairs.md, long-texts.md, structured.md, finetune.md, distill.md, images.md, models.md, tune.md]
  - Decide whether it wins: [duels.md, review.md, metrics.md, endpoints.md, judge.md, reports.md]
  - Use it: [use.md, deploy.md, serve.md, replace.md, api.md]
  - Train in other ways: [feedback.md, grpo.md, environments.md, own-method.md, pretrain.md]
  - Manage runs: [runs.md, recipes.md, keys.md, scale.md]
  - Other kinds of model: [chess.md, agent.md, robot.md]
  - Reference:
      - glossary.md
      - commands.md
      - python.md
      - jobs.md
      - performance.md
      - migrating.md
      - architecture.md
