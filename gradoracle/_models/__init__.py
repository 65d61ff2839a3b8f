"""The public checks of whole models. Their work is done in `_watch` and `_rules`."""
