"""The HTML pages and tables that show results."""
