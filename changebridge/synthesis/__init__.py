"""Trains generators, and synthesizes labeled change pairs with them."""
