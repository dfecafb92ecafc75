"""What `python -m bench` times: the cases, their baselines, and the check that they agree."""
