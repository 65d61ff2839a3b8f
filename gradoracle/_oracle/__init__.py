"""Compute the reference derivatives of a case, and how far rounding may move each element.

The way in is `answer.oracle`.
"""
