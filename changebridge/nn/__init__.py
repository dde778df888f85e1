"""Layers, backbones, losses and CLIP."""
