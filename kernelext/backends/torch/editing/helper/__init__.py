"""These modules run in the helper process, where Inductor generates the kernel again."""
