"""Chainable, exactly resumable data pipes for training diffusion models on precomputed latents."""
