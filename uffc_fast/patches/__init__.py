"""Filling a hole with patches from the rest of the picture, on any device.

Pictures are float32 [H, W, C] and areas boolean [H, W]. Nothing here knows of files or models.
"""
