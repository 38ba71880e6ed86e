"""These modules run only in the helper process, never in the notebook."""
