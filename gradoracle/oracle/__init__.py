"""Reference derivatives and their rounding bounds. The only code that reads jaxprs."""
