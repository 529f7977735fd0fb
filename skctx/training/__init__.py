"""The training loop, with its parameters, schedules, checkpoints, callbacks and distribution."""
