"""Training the embedder."""
