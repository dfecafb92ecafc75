"""Scoring inpainted pictures."""
