"""Inpainting real photos."""
