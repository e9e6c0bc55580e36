"""Files, images, output directories, schema validation and the console."""
