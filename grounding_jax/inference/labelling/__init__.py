"""Auto-labelling for `label`: turns a directory of images into a COCO, YOLO or VOC dataset."""
