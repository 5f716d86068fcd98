"""One parser for each format of label file. A parser turns the file's bytes into a `Table`."""
