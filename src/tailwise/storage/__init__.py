"""The model directory: its schema, migrations and files."""
