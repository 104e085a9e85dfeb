"""From ATen to our graph: how ops are traced, the importer, and each op's rule."""
