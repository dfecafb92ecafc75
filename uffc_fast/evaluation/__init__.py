"""Scoring models on a folder: the cases, the ways to fill them, and the tables of their scores."""
