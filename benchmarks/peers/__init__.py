"""The peers, on PyTorch. Nothing here imports JAX, so they can have an environment of their own."""
