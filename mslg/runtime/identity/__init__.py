"""Resolution of tracklets into identities. This package operates on arrays and performs no file I/O."""
