"""Sweeps: check a framework's own operators on many inputs, as `gradoracle check` does.

`plan.plan` lists the `tasks`, one for each input. `run.locally` or `cluster.run` hands them to
worker processes, where `execute` runs each with the oracle's answers from the disk cache in
`store`. `files` lists and runs the tasks of `gradoracle fixtures verify`, one for each fixture.
`results` holds what comes back, and `known_failures` marks the failures that a user has listed.
"""
