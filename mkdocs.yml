site_name: edgekit
site_description: Train, run and score detectors of edges, skeletons and saliency
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn}
nav:
  - Getting started: index.md
  - Installing: installing.md
  - Tasks:
      - Predicting: predicting.md
      - Using the lines: uses.md
      - Video: video.md
      - Masks of cracks and vessels: masks.md
      - Lengths and widths: graphs.md
      - Closed regions: regions.md
      - Georeferenced scenes: geospatial.md
      - Classes and semantic edges: classes.md
      - Scoring your own maps: scoring.md
      - Training on your own data: own-data.md
      - Depth and other bands: bands.md
      - Multi-GPU, resuming and W&B: training.md
      - Loading and sharing models: sharing.md
      - GPU performance: gpu.md
      - In your own Lightning code: lightning.md
      - MatchED: matched.md
      - Baselines and imported weights: baselines.md
      - Experiments for a paper: experiments.md
      - Writing a plugin: plugins.md
  - Reference:
      - Glossary: glossary.md
      - Recipes: recipes.md
      - Image files: images.md
      - Label files: labels.md
      - Detectors: detectors.md
      - Data sets: datasets.md
      - Models: models.md
      - The default model: model-card.md
      - Results and speed: results.md
      - Python API: api.md
      - Architecture: architecture.md
