"""Explain a failure that the judge has found.

The way in is `explain.explain`. It looks at a `Window` of the failing array on the host, and may
run the candidate again, to take a bundle of probes apart or to see what the error depends on.
"""
