"""Tasks: each joins a graph, a reader and a metric."""
