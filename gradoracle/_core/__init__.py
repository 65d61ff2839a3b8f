"""The data that all other packages exchange. Nothing here needs JAX or a framework.

Start with `case.Case`, which says what to differentiate; then `answers.Answers`, the reference
values with their error bounds; then `report.Report`, the result.
"""
