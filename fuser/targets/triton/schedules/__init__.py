"""Choose how a GPU walks a kernel. Each module opens with the nests of its schedules."""
