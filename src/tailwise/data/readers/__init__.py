"""The readers of DATA. They list images with their labels, splits and groups.

`sources` selects a reader, which returns a `listing.Listing`; `listing.build_splits` then applies
the `options.ReadOptions`. `formats` parses label files into the one `table.Table` type.
"""
