"""The Brownian bridge: its scheduler, denoisers, codecs, controls, losses and training."""
