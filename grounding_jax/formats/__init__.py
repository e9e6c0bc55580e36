"""Annotation formats: COCO, Pascal VOC, YOLO and JSON Lines. One module loads and saves each."""
