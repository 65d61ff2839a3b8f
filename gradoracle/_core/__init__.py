"""The data that all other packages exchange. Nothing here needs JAX or a framework.

Start with `case.Case`, the question; `answers.Answers`, the oracle's reply; and `report.Report`.
"""
