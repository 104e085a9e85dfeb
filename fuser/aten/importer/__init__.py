"""Turn a traced ATen graph into ours."""
