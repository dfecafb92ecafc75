"""What can be learned. `protocol.Task` is all that the trainer and the loop know of a task."""
