"""Show a sweep's results: `terminal.show`, `data.as_json`, `data.as_junit` and `page.as_html`."""
