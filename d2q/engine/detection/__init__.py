"""The detector's Detectron2 components: meta-architecture, datasets, mappers, hooks and evaluator."""
