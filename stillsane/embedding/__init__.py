"""Maps texts to vectors, whose distance measures the difference in meaning."""
