"""The datasets in COCO's annotation format and its extensions."""
