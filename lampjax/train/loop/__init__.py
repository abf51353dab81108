"""Running steps over batches: `fit`, `evaluate`, and what they share."""
