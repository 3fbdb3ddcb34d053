"""General-purpose utilities with no knowledge of edgekit's domain."""
