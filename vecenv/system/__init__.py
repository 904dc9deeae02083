"""All that differs between operating systems. Each call degrades where Linux's form is missing."""
