"""A sweep's results for the terminal, as JSON and JUnit XML, and as a web page."""
