"""Network inference: backends, bundles and the embedder."""
