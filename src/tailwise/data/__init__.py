"""Any source of images, read into one `ImageSet`."""
